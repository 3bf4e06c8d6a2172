"""The baselines' displacement arithmetic, against closed forms and SciPy. No external tool runs here."""

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from regpipe.core.affine import build_affine
from regpipe.core.grid import RAS_AFFINE, Grid
from regpipe.core.inversion import invert_displacements
from regpipe.errors import ToolError
from regpipe.registration.baselines.displacements import center_displacements, warp_channels
from regpipe.registration.baselines.elastix import evaluate_bsplines

GRID = Grid((30, 36, 40), build_affine(2) @ RAS_AFFINE)
INDICES = np.indices(GRID.shape, np.float32)
OFFSETS = INDICES - np.reshape([14, 18, 21], (3, 1, 1, 1)).astype(np.float32)


def build_radial_field(scale):
    """Displacements that multiply lengths at the center by `scale`."""
    return (scale - 1) * OFFSETS * np.exp(-(OFFSETS**2).sum(axis=0) / 40)


@pytest.mark.parametrize("scale", [0.1, 0.5, 1.5, 3])
def test_inversion_is_exact_under_compression_and_expansion(scale):
    field = build_radial_field(scale)
    sources = INDICES + invert_displacements(field)
    targets = sources + [map_coordinates(component, sources, order=1, mode="nearest") for component in field]
    assert np.linalg.norm(targets - INDICES, axis=0).max() < 2e-3


def test_folding_affects_the_inverse_only_locally():
    field = build_radial_field(-0.5)
    inverse = invert_displacements(field)
    assert np.isfinite(inverse).all()
    residuals = np.linalg.norm(inverse + warp_channels(field, inverse), axis=0)
    assert residuals[np.linalg.norm(OFFSETS, axis=0) > 3].max() < 2e-3


def test_field_with_nan_raises_tool_error():
    with pytest.raises(ToolError, match="contains NaN"):
        center_displacements([build_radial_field(1), build_radial_field(np.nan)])


def test_centering_preserves_correspondences():
    expected = build_radial_field(1.6)
    first, second = center_displacements([np.zeros_like(expected), expected])
    assert abs(first + second).max() < 4e-3
    first_inverse = invert_displacements(first)
    assert abs(first_inverse + warp_channels(second, first_inverse) - expected).max() < 0.1


def test_bsplines_match_scipy():
    coefficients = np.random.default_rng(0).normal(size=(2, 3, 9, 10, 12))  # sessions, (x, y, z), z, y, x
    splines = {"GridOrigin": [-15, -16, -17], "GridSpacing": [10, 11, 12], "GridSize": [12, 10, 9]}
    splines = {name: np.array(values, float) for name, values in splines.items()}
    fields = evaluate_bsplines(splines | {"TransformParameters": coefficients.ravel()}, GRID)
    axes = zip(INDICES, (-17, -16, -15), (12, 11, 10), strict=True)
    control_point_indices = [(2 * indices - origin) / step for indices, origin, step in axes]
    expected = map_coordinates(coefficients[1, 2], control_point_indices, prefilter=False)
    assert np.allclose(2 * fields[1, 0], expected, atol=1e-4)
