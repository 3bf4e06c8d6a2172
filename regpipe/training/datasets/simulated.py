"""Samples that are simulated on demand, and never repeat."""

from functools import partial

import numpy as np

from regpipe.errors import InputError
from regpipe.simulation.series import Series
from regpipe.training.config import TrainingConfig
from regpipe.training.datasets.dataset import Dataset, Sample, SampleSource

_STEPS_PER_EPOCH = 200
_MAX_VALIDATION_COUNT = 12
_MAX_SPACING_MM = 2  # coarser networks downsample the series, as they do real scans
_MIXED_GROUP_SIZES = (2, 2, 3, 3, 4)
_TRAINING_STREAM, _VALIDATION_STREAM = 1, 2  # distinct from each other, and from plain integer seeds


def build_simulated_dataset(config: TrainingConfig, group_size: int | str) -> Dataset:
    """Groups of `group_size` scans, or of varied size for a network that takes any."""
    if not isinstance(group_size, int):
        raise InputError(f"--group-size: simulated groups need a number, not {group_size!r}")
    architecture = config.build_architecture({group_size})
    group_sizes = (architecture.scans,) if architecture.scans else _MIXED_GROUP_SIZES
    step_count, spacing = config.steps_per_epoch or _STEPS_PER_EPOCH, min(architecture.spacing, _MAX_SPACING_MM)

    def simulate_sample(*seed: int) -> Sample:
        rng = np.random.default_rng(seed)
        series = Series(rng, int(rng.choice(group_sizes)), spacing, aligned=architecture.affine)
        return Sample(series.with_contrasts(architecture.contrasts), series.truth)

    def list_epoch(rng: np.random.Generator) -> list[SampleSource]:
        seeds = rng.integers(2**32, size=step_count).tolist()
        return [partial(simulate_sample, seed, _TRAINING_STREAM) for seed in seeds]

    validation_count = min(_MAX_VALIDATION_COUNT, step_count // 10 + 1)
    validation = [partial(simulate_sample, seed, _VALIDATION_STREAM) for seed in range(validation_count)]
    identity = f"simulated groups of {sorted(set(group_sizes))}"
    return Dataset(list_epoch, validation, set(group_sizes), "simulated", identity, has_fixed_shape=True)
