"""Growth as images of the mean space."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from regpipe.core.affine import apply_affine
from regpipe.core.grid import Box, Grid
from regpipe.core.resampling import resample_volume
from regpipe.core.volume import Volume
from regpipe.data.registration import RegisteredScan
from regpipe.growth.lesion import MIN_VOLUME_RATIO, LesionModel, warp_tumor_fraction
from regpipe.growth.resampled_scan import ResampledScan


class GrowthMaps(NamedTuple):
    """`infiltration` is int8: 1 infiltration, -1 regression. `log_jacobian` is positive where tissue grew."""

    infiltration: Volume | None
    log_jacobian: Volume


@dataclass(frozen=True, eq=False)
class GrowthModel:
    """The source of two sessions' maps.

    Attributes:
        log_ratio: On the coarse grid. Inside the propagated tumor, `lesion` overrides it.
        lesion: None if there is no tumor, or if the later session has no mask.
    """

    first: RegisteredScan
    later: RegisteredScan
    log_ratio: Volume
    lesion: LesionModel | None

    @classmethod
    def from_scans(cls, before: ResampledScan, after: ResampledScan, lesion: LesionModel | None) -> Self:
        first_ml = before.voxel_ml
        ratio = np.divide(after.voxel_ml, first_ml, out=np.ones_like(first_ml), where=before.brain & (first_ml > 0))
        if lesion:
            ratio[lesion.region.box] += lesion.tissue_weight * (lesion.tissue_ratio - ratio[lesion.region.box])
        return cls(before.scan, after.scan, Volume(np.log(ratio.clip(MIN_VOLUME_RATIO)), before.grid), lesion)

    def compute_maps(self, grid: Grid) -> GrowthMaps:
        """Both maps, on any grid of the mean space."""
        return GrowthMaps(self.compute_infiltration(grid), self.compute_log_jacobian(grid))

    def compute_log_jacobian(self, grid: Grid) -> Volume:
        """The log of later volume over first volume; 0 outside the brain."""
        log_ratio = resample_volume(self.log_ratio, grid)
        if self.lesion and (box := _find_overlap(grid, self.lesion.region.grid)):
            cropped = grid.crop(box)
            ratio = resample_volume(self.lesion.tumor_ratio, cropped).data
            propagated = warp_tumor_fraction(replace(self.first, grid=cropped)) >= 0.5
            np.log(ratio, out=log_ratio.data[box], where=propagated)
        return log_ratio

    def compute_infiltration(self, grid: Grid) -> Volume | None:
        """1 where tissue has become tumor, and -1 where it has ceased to be. None without a later mask."""
        if not self.later.session.tumor_mask:
            return None
        change = np.zeros(grid.shape, np.int8)
        if self.lesion and (box := _find_overlap(grid, self.lesion.region.grid)):
            cropped = grid.crop(box)
            first, later = (warp_tumor_fraction(replace(scan, grid=cropped)) for scan in (self.first, self.later))
            change[box] += (later >= 0.5) & (first < resample_volume(self.lesion.infiltration_threshold, cropped).data)
            change[box] -= (first >= 0.5) & (later < resample_volume(self.lesion.regression_threshold, cropped).data)
        return Volume(change, grid)


def _find_overlap(grid: Grid, other: Grid) -> Box | None:
    """The voxels of `grid` that lie in the bounding box of `other`."""
    indices = apply_affine(grid.inverse, other.get_corners())
    starts, stops = np.ceil(indices.min(axis=1)).clip(0), np.minimum(np.floor(indices.max(axis=1)) + 1, grid.shape)
    return tuple(map(slice, starts.astype(int), stops.astype(int))) if (starts < stops).all() else None
