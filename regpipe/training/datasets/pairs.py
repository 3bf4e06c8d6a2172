"""Samples for a pairwise network, from a fixed set of pairs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from regpipe.data.stack import ImageStack
from regpipe.registration.networks.downsampling import downsample_stack
from regpipe.training.config import TrainingConfig
from regpipe.training.datasets.dataset import MAX_VALIDATION_COUNT, Dataset, Sample, SampleSource, draw_shuffled

type PairSource = Callable[[], ImageStack]

_MAX_CACHE_BYTES = 2e9
_CONTRAST_BYTES_AT_1_MM = 5e7


def build_pair_dataset(
    training: Sequence[PairSource],
    validation: Sequence[PairSource],
    config: TrainingConfig,
    description: str,
    identity: str,
    mirror: bool = False,
) -> Dataset:
    """Training pairs are swapped at random, and with `mirror` also flipped along random axes.

    The downsampled pairs are cached if they all fit in `_MAX_CACHE_BYTES`.
    """
    architecture = config.build_architecture({2})
    validation = validation[:MAX_VALIDATION_COUNT]
    pair_bytes = _CONTRAST_BYTES_AT_1_MM * len(architecture.contrasts) / architecture.spacing**3
    is_cached = (len(training) + len(validation)) * pair_bytes <= _MAX_CACHE_BYTES

    @lru_cache(None if is_cached else 0)  # each worker process would fill its own copy of a partial cache
    def load_downsampled(source: PairSource) -> ImageStack:
        return downsample_stack(source(), architecture)

    def load_sample(source: PairSource, swap: bool = False, flipped_axes: tuple[int, ...] = ()) -> Sample:
        return Sample(_augment_pair(load_downsampled(source), swap, flipped_axes))

    def draw_augmentation(source: PairSource, rng: np.random.Generator) -> SampleSource:
        swap = rng.random() < 0.5
        return partial(load_sample, source, swap, tuple(axis for axis in (-3, -2, -1) if mirror and rng.random() < 0.5))

    def list_epoch(rng: np.random.Generator) -> list[SampleSource]:
        sources = draw_shuffled(training, config.steps_per_epoch or len(training), rng)
        return [draw_augmentation(source, rng) for source in sources]

    validation_samples = [partial(load_sample, source) for source in validation]
    return Dataset(list_epoch, validation_samples, {2}, description, identity, is_cached)


def _augment_pair(stack: ImageStack, swap: bool, flipped_axes: tuple[int, ...]) -> ImageStack:
    order = [1, 0] if swap else [0, 1]
    images, brains, tumors = (
        np.flip(array, flipped_axes)[order] for array in (stack.images, stack.brain_masks, stack.tumor_masks)
    )
    secondary_images = {
        name: {index: np.flip(contrast[source_index], flipped_axes) for index, source_index in enumerate(order)}
        for name, contrast in stack.secondary_images.items()
    }
    return replace(stack, images=images, brain_masks=brains, tumor_masks=tumors, secondary_images=secondary_images)
