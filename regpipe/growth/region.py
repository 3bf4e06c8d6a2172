"""The region around two sessions' lesions, whose change in volume is measured."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from regpipe.core.grid import Box, Grid
from regpipe.core.volume import find_bounding_box
from regpipe.growth.resampled_scan import ResampledScan

# From the lesion's voxel centers. Any nearer, the infiltration front biases the field; any farther, noise accumulates.
SHELL_MM = (4, 8)
# The corners of the trapezoidal windows in which the strain of the surrounding tissue is measured.
NEAR_BAND_MM, OUTER_BAND_MM = (2, 4, 6, 8), (9, 11, 15, 17)

_UNREGISTERED_MM = 2
_MERGE_DISTANCE_MM = 3  # components with no reliably registered tissue between them are merged
_TOLERANCE_MM = 0.01  # distances between voxels often equal a limit exactly


@dataclass(frozen=True, eq=False)
class LesionRegion:
    """Arrays in `box` of the coarse grid. The lesion is the union of the sessions' tumors and cavities.

    Attributes:
        distance_mm: From the lesion.
        weight: 1 in the lesion, fading to 0 across `SHELL_MM`.
        labels: The index of the nearest connected component of the lesion, from 0.
    """

    box: Box
    grid: Grid
    distance_mm: np.ndarray
    weight: np.ndarray
    labels: np.ndarray
    component_count: int

    @property
    def near_lesion(self) -> np.ndarray:
        """Where the registration has no data."""
        return self.distance_mm < _UNREGISTERED_MM + _TOLERANCE_MM

    def sum_components(self, values: np.ndarray) -> np.ndarray:
        """The sum of `values` over the voxels nearest to each component."""
        return np.bincount(self.labels.ravel(), values.ravel(), self.component_count)


def find_lesion_region(scans: Sequence[ResampledScan]) -> LesionRegion | None:
    """None if all masks are empty."""
    lesion = np.any([scan.lesion for scan in scans], axis=0)
    if not lesion.any():
        return None
    spacing = scans[0].spacing
    box = find_bounding_box(lesion, margin=int(OUTER_BAND_MM[-1] / spacing.min()) + 1)
    distance_mm, nearest = ndimage.distance_transform_edt(~lesion[box], spacing, return_indices=True)
    labels, component_count = ndimage.label(distance_mm <= _MERGE_DISTANCE_MM)
    weight = np.interp(distance_mm, SHELL_MM, (1, 0)).astype(np.float32)
    return LesionRegion(box, scans[0].grid.crop(box), distance_mm, weight, labels[tuple(nearest)] - 1, component_count)
