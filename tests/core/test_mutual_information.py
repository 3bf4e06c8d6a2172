import numpy as np
import pytest
from scipy import ndimage

from regpipe.core.kernels.cpu.mutual_information import compute_mutual_information


def test_mutual_information_is_the_entropy_for_separable_bins_and_zero_for_independent_ones():
    points = np.vstack([np.indices((15, 20, 20)).reshape(3, -1), np.ones(6000)])
    bins = np.arange(6000) % 3
    separable, mixed = np.array([1, 0, 0.5])[bins], np.random.default_rng(0).random(6000)
    actual = [
        compute_mutual_information(v.reshape(15, 20, 20), np.eye(3, 4), points, bins)[0] for v in (separable, mixed)
    ]
    assert actual == pytest.approx([np.log(3), 0], abs=0.01)


def test_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    volume = ndimage.gaussian_filter(rng.random((20, 24, 17)), 2)
    volume = (volume - volume.min()) / np.ptp(volume)
    points = np.vstack([rng.uniform(-2, 22, (3, 20_000)), np.ones(20_000)])  # some lie outside
    bins = (8 * ndimage.map_coordinates(volume, points[:3] + 0.8, order=1, mode="nearest")).astype(int)
    matrix, steps = np.eye(3, 4) + rng.normal(0, 0.01, (3, 4)), np.eye(12).reshape(12, 3, 4) * 1e-3

    def compute_value(matrix):
        return compute_mutual_information(volume, matrix, points, bins)[0]

    expected = np.reshape([compute_value(matrix + s) - compute_value(matrix - s) for s in steps], (3, 4)) / 2e-3
    np.testing.assert_allclose(
        compute_mutual_information(volume, matrix, points, bins)[1], expected, rtol=0.02, atol=0.005
    )
