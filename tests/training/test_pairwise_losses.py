from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from regpipe.core.grid import Grid
from regpipe.data.methods import PAIRWISE
from regpipe.data.stack import ImageStack
from regpipe.registration.networks import layers
from regpipe.registration.networks.network import build_network
from regpipe.registration.networks.pairwise.flow import compute_jacobian
from regpipe.registration.networks.pairwise.pair import Pair
from regpipe.registration.networks.pairwise.tumor_volume import estimate_tumor_mask
from regpipe.training.config import TrainingConfig
from regpipe.training.datasets.dataset import Sample
from regpipe.training.losses.pairwise import (
    compute_correlation_loss,
    compute_edge_map,
    compute_volume_loss,
    sample_jittered,
)
from regpipe.training.losses.selection import compute_loss_terms

SHAPE = (13, 15, 11)


def draw_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_edge_map_matches_scipy_sobel_after_gaussian():
    images = draw_noise(2, *SHAPE)
    blurred = ndimage.gaussian_filter(images[1].numpy(), 1, mode="constant", radius=1)
    magnitude = np.linalg.norm([ndimage.sobel(blurred, axis, mode="constant") for axis in range(3)], axis=0)
    assert compute_edge_map(images)[1].numpy() == pytest.approx(magnitude / magnitude.max(), abs=1e-4)


def test_correlation_loss_is_one_minus_weighted_pearson_correlation():
    fixed, weight = draw_noise(1, *SHAPE), draw_noise(*SHAPE, seed=1).sigmoid()
    warped = 3 + 2 * fixed + 3 * weight * draw_noise(1, *SHAPE, seed=2)
    (a, covariance), (_, b) = np.cov(fixed.ravel(), warped.ravel(), aweights=weight.ravel())
    assert compute_correlation_loss(warped, fixed, weight) == pytest.approx(1 - covariance / np.sqrt(a * b), abs=1e-4)


def build_linear_flow(matrix):
    offsets = np.indices(SHAPE) - np.reshape(SHAPE, (3, 1, 1, 1)) // 2
    return torch.tensor(np.tensordot(matrix - np.eye(3), offsets, 1), dtype=torch.float32)


def test_the_jacobian_of_a_linear_flow_is_its_determinant():
    matrix = np.eye(3) + np.random.default_rng(0).normal(0, 0.3, (3, 3))
    assert compute_jacobian(build_linear_flow(matrix)).numpy() == pytest.approx(np.linalg.det(matrix), abs=1e-4)


def test_jittered_sampling_does_not_reward_a_subvoxel_shift():
    moving, fixed = draw_noise(2, 1, 40, 40, 40)
    errors = [
        torch.sub(*sample_jittered(moving, fixed, torch.full((3, 40, 40, 40), shift))).std().item()
        for shift in (0.0, 0.5)
    ]
    assert errors[1] == pytest.approx(errors[0], rel=0.03)


def test_tumor_estimate_and_volume_loss_are_relative_to_the_brain():
    ones = torch.ones(SHAPE)
    pair, flow = Pair(Grid(SHAPE, np.eye(4)), ones[None], ones[None], ones, ones), torch.zeros(3, *SHAPE)
    flow[0] = -0.55 * (torch.arange(13.0).clamp(4, 9) - 4)[:, None, None]  # five slices shrink to 45%
    tumor = estimate_tumor_mask(pair, flow, "hard-1.5")
    assert tumor[:, 7, 5].tolist() == [0] * 4 + [1] * 5 + [0] * 4
    assert compute_volume_loss(pair, flow, tumor) == pytest.approx(1 / 0.45)

    brain = torch.nn.functional.pad(torch.ones(3, 15, 11), (0, 0, 0, 0, 5, 5))
    doubling_flow = build_linear_flow(np.diag([0.5, 1, 1]))
    assert compute_volume_loss(replace(pair, moving_brain=brain), doubling_flow, ones) == pytest.approx(1)


def test_volume_loss_has_a_gradient_in_a_folded_tumor():
    ones, compression = torch.ones(SHAPE), torch.tensor(1.2, requires_grad=True)
    pair = Pair(Grid(SHAPE, np.eye(4)), ones[None], ones[None], ones, ones)
    compute_volume_loss(pair, compression * build_linear_flow(np.diag([0, 1, 1])), ones).backward()
    assert compression.grad == pytest.approx(9)


def build_small_sample():
    images = draw_noise(5, 2, 17, 22, 19).numpy()
    contrasts = {name: dict(enumerate(pair)) for name, pair in zip(("t1", "t1ce", "t2"), images[1:], strict=False)}
    return Sample(
        ImageStack(Grid((17, 22, 19), np.eye(4)), images[0], images[0] < 9, images[0] > 9, secondary_images=contrasts)
    )


@pytest.mark.parametrize("method", PAIRWISE)
def test_every_parameter_has_a_gradient_that_checkpointing_does_not_change(monkeypatch, torch_device, method):
    config = TrainingConfig(method, size="small", edge_weight=1)
    network = build_network(config.build_architecture({2}), torch_device.device)

    def compute_gradients():
        values = torch.autograd.grad(
            compute_loss_terms(network, build_small_sample(), config, 0)["loss"], list(network.parameters())
        )
        return dict(zip(dict(network.named_parameters()), values, strict=True))

    expected = compute_gradients()
    monkeypatch.setattr(layers, "_MIN_CHECKPOINTED_SIZE", 0)
    torch.testing.assert_close(compute_gradients(), expected, atol=1e-5, rtol=1e-2)
    # The deepest windows have a single token here, so their position bias has no gradient.
    assert all(gradient.any() for name, gradient in expected.items() if "offset_bias" not in name)
