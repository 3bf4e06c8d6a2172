import numpy as np
import phantom
import pytest
import torch

from regpipe.core.affine import apply_affine
from regpipe.core.displacement import DisplacementField
from regpipe.core.grid import Grid
from regpipe.core.inversion import invert_field
from regpipe.registration.networks import layers
from regpipe.registration.networks.pairwise.halfway import split_displacement
from regpipe.registration.networks.pairwise.pair import compute_histogram_correction
from regpipe.registration.networks.pairwise.swin import WindowAttention
from regpipe.registration.networks.pairwise.tumor_volume import SOFT_MASKS

OBLIQUE_GRID = Grid(
    (31, 36, 28), phantom.build_centered_affine((31, 36, 28), 2 * phantom.build_rigid_affine((9, -6, 12))[:3, :3])
)

SHAPE = (13, 15, 11)


def draw_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("shape", [(7, 9, 11), (2, 8, 10)])
def test_window_attention_matches_torchvision(shape, shifted):
    from torchvision.models.video import swin_transformer as swin

    actual, tokens = WindowAttention(12, 3, (3, 4, 5), shifted), draw_noise(*shape, 12)
    torch.nn.init.normal_(actual.offset_bias)
    reference = swin.ShiftedWindowAttention3d(12, [3, 4, 5], [1, 2, 2] if shifted else [0, 0, 0], 3, qkv_bias=False)
    reference.qkv, reference.proj, reference.relative_position_bias_table.data = (
        actual.qkv,
        actual.out,
        actual.offset_bias.data.T,
    )
    torch.testing.assert_close(actual(tokens), reference(tokens[None])[0], atol=1e-5, rtol=0)


def test_histogram_matching_inverts_a_monotone_curve():
    image = np.random.default_rng(0).uniform(1, 2, SHAPE)
    assert image**3 + compute_histogram_correction(image**3, image.ravel() ** 3, image.ravel()) == pytest.approx(
        image, abs=0.15
    )


def test_soft_masks_match_the_published_formulas():
    masks = {name: mask(torch.tensor([0.5, 1, 1.25, 1.75, 2, 3])).tolist() for name, mask in SOFT_MASKS.items()}
    assert masks.pop("sigmoid") == pytest.approx([0.007, 0.076, 0.223, 0.777, 0.924, 0.999], abs=1e-3)
    assert masks.pop("sine") == pytest.approx([0, 0, 0.146, 0.854, 1, 1], abs=1e-3)
    assert masks == {"hard-1": [0, 0, 1, 1, 1, 1], "hard-1.5": [0, 0, 0, 1, 1, 1], "hard-2": [0, 0, 0, 0, 0, 1]}


@pytest.mark.parametrize("scales", [(0.2, 1, 1.3), (3.5, 1, 0.8)])
def test_affine_field_is_inverted_where_fixed_point_iteration_diverges(scales):
    matrix = phantom.build_rigid_affine((5, 8, -4), (1, 2, -1)) @ np.diag([*scales, 1])
    points = np.random.default_rng(0).uniform(-10, 10, (3, 50)) * np.minimum(scales, 1)[:, None]
    inverse = invert_field(DisplacementField.from_function(lambda p: apply_affine(matrix, p), OBLIQUE_GRID))
    assert inverse(points) == pytest.approx(apply_affine(np.linalg.inv(matrix), points), abs=0.05)


@pytest.mark.parametrize("push_mm", [6, -8])
def test_split_displacement_is_symmetric_and_composes_to_the_original(push_mm):
    def to_moving(points):
        return phantom.invert_mass_effect(points.T + phantom.TUMOR_CENTER, push_mm).T - phantom.TUMOR_CENTER.reshape(
            3, *[1] * (points.ndim - 1)
        )

    moving, fixed = split_displacement(DisplacementField.from_function(to_moving, OBLIQUE_GRID), OBLIQUE_GRID)
    points = np.random.default_rng(0).uniform(-14, 14, (3, 500))
    assert np.linalg.norm(moving.forward(fixed.inverse(points)) - to_moving(points), axis=0).mean() < 0.08
    assert np.linalg.norm(fixed.forward(moving.inverse(to_moving(points))) - points, axis=0).mean() < 0.15
    assert (moving.forward(points) + fixed.forward(points)) / 2 == pytest.approx(points, abs=1e-4)


def test_onednn_convolution_matches_the_default():
    layer, volumes = layers.build_convolution(9, 4), draw_noise(1, 9, 17, 22, 19).requires_grad_()
    fast, plain = layer(volumes), torch.nn.functional.conv3d(volumes, layer.weight, layer.bias, padding=1)
    values = ([out, *torch.autograd.grad(out.square().mean(), [volumes, layer.weight])] for out in (fast, plain))
    torch.testing.assert_close(*values, atol=1e-4, rtol=1e-4)
