"""Training samples and datasets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from regpipe.core.velocity import VelocityFields
from regpipe.data.stack import ImageStack

MAX_VALIDATION_COUNT = 100


@dataclass(frozen=True, eq=False)
class Sample:
    """A group with its scans in random order. Only simulated samples have true velocities."""

    stack: ImageStack
    truth: VelocityFields | None = None

    @property
    def weight(self) -> float:
        """1 plus the largest difference between consecutive sorted tumor volumes, in percent of the brain volume."""
        tumors, brains = (
            np.array(masks.sum((1, 2, 3)).tolist()) for masks in (self.stack.tumor_masks, self.stack.brain_masks)
        )
        return 1 + float(np.diff(np.sort(100 * tumors / brains)).max())


type SampleSource = Callable[[], Sample]


@dataclass(frozen=True)
class Dataset:
    """Lazily loaded training and validation samples.

    Attributes:
        epoch: Lists the samples of one epoch.
        validation: Fixed samples from other subjects.
        description: Is stored in the weights file, so it must name no subject.
        identity: Changes with the data, so that a run cannot be resumed on other data.
        is_cached: Whether the samples are kept in this process's memory, so that worker processes would not help.
        has_fixed_shape: Whether all samples share one grid, so that cuDNN autotuning and CUDA graphs apply.
        fingerprints: Those of the training and validation scans, for the weights file.
    """

    epoch: Callable[[np.random.Generator], Sequence[SampleSource]]
    validation: Sequence[SampleSource]
    group_sizes: set[int]
    description: str
    identity: str
    is_cached: bool = False
    has_fixed_shape: bool = False
    fingerprints: frozenset[str] = frozenset()


def draw_shuffled[Item](items: Sequence[Item], item_count: int, rng: np.random.Generator) -> list[Item]:
    """Draw `item_count` items, repeating none until all have been drawn."""
    return [items[index] for index in np.resize(rng.permutation(len(items)), item_count).tolist()]
