from dataclasses import replace

import numpy as np
import pytest
from training_helpers import simulate_tumor_crop

from regpipe.training.datasets.dataset import Sample


def test_sample_weight_increases_with_tumor_volume_change():
    stack = simulate_tumor_crop(2).stack
    brains = np.ones_like(stack.brain_masks)
    tumors = np.arange(brains[0].size).reshape(brains[0].shape) < brains[0].size * np.reshape(
        [0.05, 0.02], (2, 1, 1, 1)
    )
    assert Sample(replace(stack, brain_masks=brains, tumor_masks=tumors)).weight == pytest.approx(1 + 3, abs=0.01)
