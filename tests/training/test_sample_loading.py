import os
from dataclasses import replace
from functools import partial
from itertools import permutations, product

import numpy as np
import pytest
import torch

from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import get_numpy_backend
from regpipe.core.threads import limit_threads
from regpipe.core.velocity import VelocityFields
from regpipe.registration.networks.downsampling import DownsampledStack
from regpipe.training.datasets.dataset import Dataset, Sample
from regpipe.training.datasets.loader import SampleLoader
from regpipe.training.datasets.pool import build_sample_pool

GRID = Grid((4, 5, 6), np.eye(4))


def build_sample(seed):
    images = np.random.default_rng(seed).normal(size=(3, *GRID.shape)).astype("f4")
    stack = DownsampledStack(GRID, images, images > -1, images > 1, secondary_images={"t1": {0: np.flip(images[0])}})
    return Sample(stack, VelocityFields(np.full((3, 3, *GRID.shape), os.getpid()), GRID, get_numpy_backend()))


def build_source(step_count):
    def list_epoch(rng):
        return [partial(build_sample, seed) for seed in rng.integers(2**32, size=step_count)]

    return Dataset(list_epoch, [partial(build_sample, 0)], {3}, "", "")


def test_workers_yield_the_same_samples_in_order(torch_device):
    source, random_state = build_source(7), torch.get_rng_state()
    serial, parallel = (SampleLoader(source, torch_device.device, worker_count) for worker_count in (0, 2))
    worker_ids = set()
    for seed, start_index, expected_count in [((0, 1), 2, 5), (None, 0, 1), ((0, 2), 0, 7)]:
        samples = list(parallel.load_samples(seed, start_index))
        assert len(samples) == expected_count
        for actual, expected in zip(samples, serial.load_samples(seed, start_index), strict=True):
            assert isinstance(actual.stack, DownsampledStack)
            assert torch_device.device == "cpu" or actual.stack.images.is_pinned()
            for name in ("images", "brain_masks", "tumor_masks"):
                np.testing.assert_array_equal(getattr(actual.stack, name), getattr(expected.stack, name))
            np.testing.assert_array_equal(
                actual.stack.secondary_images["t1"][0], expected.stack.secondary_images["t1"][0]
            )
            worker_ids.add(actual.truth.values.max())
    assert len(worker_ids - {os.getpid()}) == 2
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_pool_permutes_and_flips_images_and_masks_together(torch_device):
    source = replace(build_source(1), epoch=lambda rng: [partial(build_sample, 1)])
    with limit_threads(1):
        pool = build_sample_pool(source, 400, torch_device.device)
    images = build_sample(1).stack.images
    expected = {
        images[list(order), ::a, ::b, ::c].tobytes()
        for order in permutations(range(3))
        for a, b, c in product((1, -1), repeat=3)
    }
    stacks = [load().stack for load in pool.epoch(np.random.default_rng(0))]
    assert {stack.images.numpy(force=True).tobytes() for stack in stacks} == expected
    assert all(torch.equal(stack.tumor_masks, stack.images > 1) for stack in stacks)
    assert stacks[0].images.device.type == torch_device.device
    assert Sample(stacks[0]).weight == pytest.approx(build_sample(1).weight)
    np.testing.assert_array_equal(pool.validation[0]().stack.images.cpu(), build_sample(0).stack.images)
