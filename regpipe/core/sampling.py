"""Trilinear sampling of a volume, for linear registration."""

import numpy as np

from regpipe.core.affine import apply_affine, build_affine
from regpipe.core.grid import Grid
from regpipe.core.kernels import cpu
from regpipe.core.volume import Volume

_UNIT_CORNERS = np.indices((2, 2, 2))


def is_in_field_of_view(grid: Grid, points: np.ndarray) -> np.ndarray:
    """Whether each of (3, n) RAS points lies between the outermost voxel centers of `grid`."""
    indices = apply_affine(grid.inverse, points).T
    return ((indices >= 0) & (indices <= np.array(grid.shape) - 1)).all(axis=1)


def sample_volume(volume: Volume, points: np.ndarray) -> np.ndarray:
    """Values at (3, n) RAS points, with nearest-neighbor extrapolation."""
    return cpu.sample_points(volume.data[None], apply_affine(volume.grid.inverse, points))[0]


def sample_on_grid(volume: Volume, matrix: np.ndarray, grid: Grid) -> np.ndarray:
    """Flattened values at the voxels of `grid` under a 4x4 RAS transform; NaN outside `volume`."""
    last_index = np.maximum(np.array(grid.shape) - 1, 1)
    corners = apply_affine(volume.grid.inverse @ matrix @ grid.affine, _UNIT_CORNERS * last_index.reshape(3, 1, 1, 1))
    return cpu.warp_array(volume.data, corners, build_affine(1 / last_index), grid.shape, np.nan).ravel()
