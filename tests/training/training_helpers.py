from dataclasses import replace
from functools import cache, partial

import numpy as np

from regpipe.core.kernels.backend import get_numpy_backend
from regpipe.data.stack import ImageStack
from regpipe.simulation.series import simulate_series
from regpipe.training.config import TrainingConfig
from regpipe.training.datasets.dataset import Sample
from regpipe.training.datasets.simulated import build_simulated_dataset

CPU_BACKEND = get_numpy_backend()

TINY_CONFIG = TrainingConfig("unet-2stage", spacing=8, epochs=2, steps_per_epoch=3)


def simulate_tumor_crop(seed):
    """An 80 mm cube around the tumor of a simulated pair, which takes a tenth of the time to train on."""
    stack, truth = simulate_series(np.random.default_rng(seed), 2)
    if not stack.tumor_masks.any():
        return None
    starts = np.clip(np.argwhere(stack.tumor_masks.any(axis=0)).mean(axis=0) - 20, 0, np.array(stack.grid.shape) - 41)
    box = tuple(slice(start, start + 41) for start in starts.astype(int))
    arrays = (array[:, *box].copy() for array in (stack.images, stack.brain_masks, stack.tumor_masks))
    return Sample(ImageStack(stack.grid.crop(box), *arrays), truth)


PAIRWISE_CONFIG = TrainingConfig("vtn", 6, 1, 200, anneal=True, size="tiny", contrasts="flair", inception=False)


def build_small_dataset(config):
    """Two cached training samples and one for validation, so that no step simulates."""
    dataset = build_simulated_dataset(config, 2)
    sources = [cache(load) for load in (*dataset.epoch(np.random.default_rng(0))[:2], dataset.validation[0])]
    return replace(dataset, epoch=lambda rng: rng.choice(sources[:-1], config.steps_per_epoch), validation=sources[-1:])


class InterruptionError(Exception):
    pass


def interrupt_after(dataset, step_count):
    remaining_steps = iter(range(step_count))

    def load(loader):
        if next(remaining_steps, None) is None:
            raise InterruptionError
        return loader()

    return replace(dataset, epoch=lambda rng: [partial(load, loader) for loader in dataset.epoch(rng)])
