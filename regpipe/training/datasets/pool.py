"""A fixed set of samples in device memory, for U-Nets that train faster than the host can simulate."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from regpipe.data.stack import ImageStack
from regpipe.registration.networks.transfer import upload_array
from regpipe.training.datasets.dataset import Dataset, Sample, SampleSource, draw_shuffled
from regpipe.training.datasets.loader import EpochSeed, SampleLoader, convert_arrays

_POOL_SEED = (0,)


def build_sample_pool(source: Dataset, steps_per_epoch: int, device: str) -> Dataset:
    """Keep one epoch of `source`, and its validation set, on `device`.

    Each training step permutes the scans of one pooled group and flips its axes at random. The samples have neither
    true velocities nor secondary contrasts. A simulated triplet at 1 mm takes 82 MB.
    """
    loader = SampleLoader(source, device)

    def upload_stacks(seed: EpochSeed) -> list[ImageStack]:
        stacks = (replace(sample.stack, secondary_images={}) for sample in loader.load_samples(seed))
        return [convert_arrays(stack, partial(upload_array, device=device)) for stack in stacks]

    training_stacks, validation_stacks = upload_stacks(_POOL_SEED), upload_stacks(None)

    def list_epoch(rng: np.random.Generator) -> list[SampleSource]:
        return [
            partial(_augment_stack, stack, rng.permutation(len(stack.images)), np.flatnonzero(rng.random(3) < 0.5))
            for stack in draw_shuffled(training_stacks, steps_per_epoch, rng)
        ]

    return replace(
        source,
        epoch=list_epoch,
        validation=[partial(Sample, stack) for stack in validation_stacks],
        identity=f"{source.identity}, pool of {len(training_stacks)}",
        is_cached=True,
    )


def _augment_stack(stack: ImageStack, scan_order: np.ndarray, flipped_axes: np.ndarray) -> Sample:
    def augment_volumes(volumes: Tensor) -> Tensor:
        return torch.stack([volumes[int(scan)] for scan in scan_order]).flip([1 + int(axis) for axis in flipped_axes])

    return Sample(convert_arrays(stack, augment_volumes))
