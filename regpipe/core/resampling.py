"""Resampling volumes through displacement fields and affines."""

from math import prod

import numpy as np

from regpipe.core.displacement import DisplacementField
from regpipe.core.grid import Box, Grid, Shape
from regpipe.core.kernels import cpu
from regpipe.core.volume import Volume, find_bounding_box

_MIN_SEARCH_FRACTION = 1 / 30  # output voxels per mask voxel, below which cropping is not worth its cost


def warp_volume(volume: Volume, field: DisplacementField, reference_grid: Grid) -> Volume:
    """Resample `volume` so that the result at p is its value at field(p), and 0 outside it.

    Intensities and masks are interpolated linearly, and masks then thresholded at 0.5; labels use the nearest
    neighbor. `reference_grid` must lie within `field.grid`, and is fastest if the two have the same axes.
    """
    to_control = field.grid.inverse @ reference_grid.affine
    if not np.allclose(to_control[:3, :3], np.diag(to_control.diagonal()[:3]), rtol=0, atol=1e-6):
        return warp_volume(volume, DisplacementField.from_function(field, reference_grid), reference_grid)
    positions = field.compute_indices(volume.grid)
    if volume.data.dtype != bool:
        values = cpu.warp_array(volume.data, positions, to_control, reference_grid.shape)
        return Volume(values.astype(volume.data.dtype, copy=False), reference_grid)
    mask = np.zeros(reference_grid.shape, bool)
    if box := _find_warped_box(volume.data, positions, to_control, reference_grid.shape):
        cropped_grid = reference_grid.crop(box)
        fractions = cpu.warp_array(volume.data, positions, field.grid.inverse @ cropped_grid.affine, cropped_grid.shape)
        np.greater_equal(fractions, 0.5, out=mask[box])
    return Volume(mask, reference_grid)


def resample_volume(volume: Volume, reference_grid: Grid, matrix: np.ndarray | None = None) -> Volume:
    """`warp_volume` through a 4x4 RAS transform from `reference_grid` to `volume`; by default the identity."""
    field = DisplacementField.from_affine(np.eye(4) if matrix is None else matrix, reference_grid)
    return warp_volume(volume, field, reference_grid)


def _find_warped_box(mask: np.ndarray, positions: np.ndarray, to_control: np.ndarray, shape: Shape) -> Box | None:
    """A box of the output that contains the warped mask, or None if that is empty. Arguments as for `warp_array`."""
    if prod(shape) < _MIN_SEARCH_FRACTION * mask.size:
        return tuple(slice(0, size) for size in shape)
    if not mask.any() or not (cells := _find_overlapping_cells(find_bounding_box(mask), positions)).any():
        return None
    cell_bounds = np.array([(extent.start, extent.stop) for extent in find_bounding_box(cells)], float).T
    cell_bounds[0, cell_bounds[0] == 0], cell_bounds[1, cell_bounds[1] == cells.shape] = -np.inf, np.inf  # extrapolated
    voxel_bounds = (cell_bounds - to_control[:3, 3]) / to_control.diagonal()[:3]
    starts, stops = np.floor(voxel_bounds.min(axis=0)).clip(0), np.minimum(np.ceil(voxel_bounds.max(axis=0)) + 1, shape)
    return tuple(map(slice, starts.astype(int), stops.astype(int))) if (starts < stops).all() else None


def _find_overlapping_cells(box: Box, positions: np.ndarray) -> np.ndarray:
    """The control grid cells that may map into `box`: those whose corners are not all beyond one of its faces."""
    axes = zip(positions, box, strict=True)
    is_outside = np.concatenate([(indices < extent.start - 1, indices > extent.stop) for indices, extent in axes])
    is_outside = is_outside[:, 1:] & is_outside[:, :-1]
    is_outside = is_outside[:, :, 1:] & is_outside[:, :, :-1]
    return ~(is_outside[..., 1:] & is_outside[..., :-1]).any(axis=0)
