from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from training_helpers import (
    CPU_BACKEND,
    PAIRWISE_CONFIG,
    simulate_tumor_crop,
)

from regpipe import InputError
from regpipe.core.displacement import DisplacementField
from regpipe.core.resampling import warp_volume
from regpipe.core.volume import Volume
from regpipe.data.options import Options
from regpipe.io.checkpoint import read_checkpoint
from regpipe.registration.method import load_method
from regpipe.simulation.series import compute_landmark_errors
from regpipe.training.config import TrainingConfig
from regpipe.training.datasets.dataset import Dataset
from regpipe.training.datasets.pairs import build_pair_dataset
from regpipe.training.loop import train_network


@pytest.fixture(scope="module")
def samples():
    return list(filter(None, map(simulate_tumor_crop, range(70))))


def load_network(name, path, **options):
    return load_method(Options(methods=(name,), device="cpu", weights=(path,), refine=False, **options))


def compute_near_error(method, samples):
    errors = [compute_landmark_errors(sample.stack, sample.truth, method.run(sample.stack)) for sample in samples[:12]]
    return np.mean([error["near"] for error in errors])


@pytest.fixture(scope="module")
def unregistered_error(samples):
    return compute_near_error(load_method(Options(methods=("affine",))), samples)


# Each bound on the remaining fraction of the error is 8 to 10% above the measured value.
@pytest.mark.parametrize(
    ("method", "spacing", "step_count", "max_fraction"),
    [("unet", 4, 300, 0.81), ("unet-2stage", 3, 300, 0.86), ("groupnet", 2, 60, 0.5)],
)
def test_brief_training_reduces_the_landmark_error_of_held_out_subjects(
    tmp_path, samples, unregistered_error, method, spacing, step_count, max_fraction
):
    sources = [partial(replace, sample) for sample in samples[12:]]
    dataset = Dataset(lambda rng: rng.choice(sources[2:], step_count), sources[:2], {2}, "", "")
    weights = train_network(dataset, TrainingConfig(method, spacing, epochs=1, anneal=True), tmp_path, CPU_BACKEND)
    assert compute_near_error(load_network(method, weights), samples) < max_fraction * unregistered_error


@pytest.fixture(scope="module")
def pair_dataset(samples):
    sources = [partial(getattr, sample, "stack") for sample in samples[12:]]
    return build_pair_dataset(sources[2:], sources[:2], PAIRWISE_CONFIG, "", "", mirror=True)


@pytest.fixture(scope="module")
def train_pairwise(tmp_path_factory, pair_dataset):
    @cache
    def train(method):
        config = replace(PAIRWISE_CONFIG, method=method, learning_rate=1e-3 if method == "vtn" else 3e-3)
        return config, train_network(pair_dataset, config, tmp_path_factory.mktemp(method), CPU_BACKEND)

    return train


@pytest.mark.parametrize(("method", "max_fraction"), [("transmorph", 0.8), ("voxelmorph", 0.74), ("vtn", 0.7)])
def test_brief_training_of_a_pairwise_network_reduces_the_landmark_error(
    train_pairwise, samples, unregistered_error, method, max_fraction
):
    _, weights = train_pairwise(method)
    assert compute_near_error(load_network(method, weights), samples) < max_fraction * unregistered_error


def compute_squared_volume_ratio(method, stack):
    """Of the larger tumor, before and after it is warped to the other scan."""
    small, large = np.argsort(stack.tumor_masks.sum(axis=(1, 2, 3)))
    deformations, tumor = method.run(stack), Volume(stack.tumor_masks[large], stack.grid)
    small_to_large = DisplacementField.from_function(
        lambda points: deformations[large].forward(deformations[small].inverse(points)), stack.grid
    )
    return np.exp(2 * abs(np.log(warp_volume(tumor, small_to_large, stack.grid).nonzero_ml / tumor.nonzero_ml)))


def test_second_stage_preserves_the_tumor_that_the_first_compresses(tmp_path, train_pairwise, pair_dataset, samples):
    config, first = train_pairwise("voxelmorph")
    second = train_network(
        pair_dataset, replace(config, preserve_tumor_volume=True), tmp_path, CPU_BACKEND, read_checkpoint(first)
    )
    methods = (
        load_network("voxelmorph", first),
        load_network("voxelmorph", second, preserve_tumor_volume=True),
    )
    baseline, preserving = (
        np.mean([compute_squared_volume_ratio(method, sample.stack) for sample in samples[:8]]) for method in methods
    )
    assert baseline > 1.5
    assert preserving < 1.3
    second_arrays = read_checkpoint(second).arrays
    assert all((second_arrays[name] == array).all() for name, array in read_checkpoint(first).arrays.items())
    with pytest.raises(InputError, match="trained with spacing 6, but this training has 4"):
        train_network(pair_dataset, replace(config, spacing=4), tmp_path / "other", CPU_BACKEND, read_checkpoint(first))
