from dataclasses import replace

import numpy as np
import pytest
import torch

from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import get_torch_backend
from regpipe.core.velocity import VelocityFields
from regpipe.data.stack import ImageStack
from regpipe.simulation.series import compute_landmark_errors, simulate_series
from regpipe.training.config import TrainingConfig
from regpipe.training.losses.groupwise import compute_unsupervised_loss, local_correlation


@pytest.fixture(scope="module")
def series():
    return simulate_series(np.random.default_rng(2), 3)


def test_true_velocities_align_the_simulated_images(series):
    stack, truth = series
    truth = truth.to(get_torch_backend("cpu"))
    scores = [
        compute_unsupervised_loss(stack, replace(truth, values=truth.values * scale), 2, 0, TrainingConfig())["score"]
        for scale in (1, 0, 2)
    ]
    assert scores[0] < min(scores[1:]) - 0.05
    assert max(compute_landmark_errors(stack, series[1], series[1].to_deformations()).values()) < 0.05


def test_local_correlation_equals_squared_pearson_correlation():
    images = torch.randn((2, 7, 8, 9), generator=torch.Generator().manual_seed(0))
    mean, window = images.mean(0), np.s_[1:6, 2:7, 3:8]
    expected = np.corrcoef(images[1][window].ravel(), mean[window].ravel())[0, 1] ** 2
    assert local_correlation(images, mean, 5)[1, 3, 4, 5] == pytest.approx(expected, abs=1e-4)


def test_local_correlation_stays_bounded_in_flat_windows():
    images = torch.nn.functional.pad(torch.full((2, 12, 12, 12), 3000.0), (6,) * 6).requires_grad_()
    correlation = local_correlation(images, images.mean(0), 9)
    correlation.sum().backward()
    assert 0 <= correlation.min() <= correlation.max() <= 1
    assert images.grad.isfinite().all()


def test_each_loss_option_changes_its_term():
    images = np.repeat(np.random.default_rng(0).normal(size=(1, 31, 35, 33)).astype("f4"), 2, axis=0)
    tumors = np.zeros(images.shape, bool)
    tumors[:, 8:23, 10:25, 9:24] = True
    images[1, 12:19, 14:21, 13:20] = 9  # the scans differ only deep in the tumor
    stack = ImageStack(Grid(images.shape[1:], np.eye(4)), images, np.ones_like(tumors), tumors)
    identity = VelocityFields.zeros(2, stack.grid.with_spacing(2), get_torch_backend("cpu"))
    bump = torch.zeros_like(identity.values)
    bump[0, 0, 7, 8, 8] = 0.2

    def compute_terms(velocities=identity, **options):
        return compute_unsupervised_loss(stack, velocities, 1, 2.0, TrainingConfig(**options))

    assert compute_terms()["score"] == pytest.approx(-1, abs=1e-3)
    assert compute_terms(masking=False)["score"] > -0.99
    assert compute_terms(csf_dice=0.5)["csf_dice"] == pytest.approx(1)
    assert compute_terms(identity.add_update(bump))["roughness"] == pytest.approx(
        2 * 6 * 0.1**2 / (3 * bump.numel()), rel=0.1
    )
    assert compute_terms(identity.add_update(bump), free_tumor=True)["roughness"] == 0
