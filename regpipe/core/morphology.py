"""Binary morphology without scipy, whose import takes longer than these operations."""

import numpy as np

from regpipe.core.kernels.cpu.holes import fill_holes
from regpipe.core.volume import Volume, find_bounding_box

_GAP_RADIUS_MM = 2


def dilate_mask(mask: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Dilate by a box that extends `radii` voxels to each side along each axis."""
    dilated = mask.copy()
    for axis, radius in enumerate(radii):
        view = np.moveaxis(dilated, axis, 0)
        for _ in range(radius):
            view[1:] |= view[:-1]
            view[:-1] |= view[1:]
    return dilated


def fill_cores(mask: Volume) -> np.ndarray:
    """Fill the holes of `mask`, including those that gaps of up to 4 mm connect to the background.

    Segmenters often outline a tumor's rim and omit its core, and one missing voxel must not decide whether it counts.
    """
    filled = np.zeros(mask.grid.shape, bool)
    if not mask.data.any():
        return filled
    box, radii = find_bounding_box(mask.data), np.rint(_GAP_RADIUS_MM / mask.grid.spacing).astype(int)
    solid = fill_holes(mask.data[box])
    sealed = dilate_mask(solid, radii)
    cores = fill_holes(sealed) & ~sealed
    filled[box] = fill_holes(solid | (dilate_mask(cores, radii + 1) & (sealed | cores))) if cores.any() else solid
    return filled
