"""Dilation against scipy, and the filling of perforated shells."""

import numpy as np
import pytest
from scipy import ndimage

from regpipe.core.affine import build_affine
from regpipe.core.grid import Grid
from regpipe.core.morphology import dilate_mask, fill_cores
from regpipe.core.volume import Volume


def test_dilation_matches_scipy():
    mask = np.random.default_rng(0).random((9, 12, 15)) > 0.99
    assert np.array_equal(dilate_mask(mask, np.array([2, 0, 1])), ndimage.binary_dilation(mask, np.ones((5, 1, 3))))


@pytest.mark.parametrize("spacing", [(1, 1, 1), (3, 0.8, 0.9)])
@pytest.mark.parametrize(("gap_mm", "is_filled"), [(0, True), (1, True), (3, True), (10, False)])
def test_a_core_is_filled_unless_its_opening_is_wide(spacing, gap_mm, is_filled):
    grid = Grid(tuple(int(48 / step) for step in spacing), build_affine(spacing, (-24, -24, -24)))
    points = grid.get_points()
    radius = np.linalg.norm(points, axis=0)
    channel = (points[0] > 0) & (np.hypot(points[1], points[2]) < gap_mm / 2)
    ball, shell = radius < 20, (radius < 20) & (radius > 16) & ~channel
    filled = fill_cores(Volume(shell, grid))
    assert not (filled & ~ball).any()
    assert filled.sum() == pytest.approx((ball if is_filled else shell).sum(), rel=0.005)
