"""Loading of samples in worker processes, with torch's DataLoader."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import Array, get_numpy_backend
from regpipe.core.threads import get_thread_count, limit_threads
from regpipe.core.velocity import VelocityFields
from regpipe.data.stack import ImageStack
from regpipe.training.datasets.dataset import Dataset, Sample, SampleSource

type EpochSeed = tuple[int, ...] | None
"""The seed of a training epoch, or None for the validation set."""


class SampleLoader:
    """Yields samples in order. Those from worker processes hold tensors, which are pinned if `device` is "cuda".

    By default, `worker_count` is the thread budget on CUDA. It is 0 on the CPU, where workers would compete with the
    network, and for samples that are cached in this process.
    """

    def __init__(self, dataset: Dataset, device: str, worker_count: int | None = None) -> None:
        if worker_count is None:
            worker_count = 0 if device == "cpu" or dataset.is_cached else get_thread_count()
        self._torch_dataset = _TorchDataset(dataset)
        self._keys: list[tuple[EpochSeed, int]] = []
        self._data_loader = None
        if worker_count:
            self._data_loader = DataLoader(
                self._torch_dataset,
                batch_size=None,
                sampler=self._keys,
                num_workers=worker_count,
                pin_memory=device == "cuda",
                persistent_workers=True,
                multiprocessing_context="fork",  # sample sources are closures, which cannot be pickled
                generator=torch.Generator(),  # leaves the global random state unchanged
                worker_init_fn=lambda _: gc.freeze(),  # freeing inherited CUDA objects would abort the worker
            )

    def count_samples(self, seed: EpochSeed) -> int:
        return len(self._torch_dataset.list_sources(seed))

    def load_samples(self, seed: EpochSeed, start_index: int = 0) -> Iterator[Sample]:
        """Iterate over one epoch from `start_index`. Only one iterator may be in use at a time."""
        if self._data_loader is None:
            return (load() for load in self._torch_dataset.list_sources(seed)[start_index:])
        self._keys[:] = [(seed, index) for index in range(start_index, self.count_samples(seed))]
        return (sample.to_sample() for sample in self._data_loader)


def convert_arrays(stack: ImageStack, convert: Callable[[Array], Array]) -> ImageStack:
    """Apply `convert` to every image and mask of `stack`."""
    images, brains, tumors = map(convert, (stack.images, stack.brain_masks, stack.tumor_masks))
    secondary_images = {
        name: {index: convert(image) for index, image in images_by_index.items()}
        for name, images_by_index in stack.secondary_images.items()
    }
    return replace(stack, images=images, brain_masks=brains, tumor_masks=tumors, secondary_images=secondary_images)


@dataclass(frozen=True)
class _WorkerSample:
    """A picklable `Sample`. Its stack holds tensors, which are passed in shared memory."""

    stack: ImageStack
    truth: tuple[np.ndarray, Grid] | None

    def pin_memory(self) -> Self:
        return replace(self, stack=convert_arrays(self.stack, Tensor.pin_memory))

    def to_sample(self) -> Sample:
        return Sample(self.stack, VelocityFields(*self.truth, get_numpy_backend()) if self.truth else None)


class _TorchDataset(torch.utils.data.Dataset):
    def __init__(self, dataset: Dataset) -> None:
        @lru_cache(2)
        def list_sources(seed: EpochSeed) -> Sequence[SampleSource]:
            return dataset.validation if seed is None else dataset.epoch(np.random.default_rng(seed))

        self.list_sources = list_sources

    def __getitem__(self, key: tuple[EpochSeed, int]) -> _WorkerSample:
        seed, index = key
        with limit_threads(1):
            sample = self.list_sources(seed)[index]()
        stack = convert_arrays(sample.stack, lambda array: torch.as_tensor(np.ascontiguousarray(array)))
        return _WorkerSample(stack, (sample.truth.values, sample.truth.grid) if sample.truth else None)
