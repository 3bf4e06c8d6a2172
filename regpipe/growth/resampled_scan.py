"""A registered scan on the coarse grid on which growth is measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import ndimage

from regpipe.core.affine import find_nearest_rotation
from regpipe.core.filters import smooth_volume
from regpipe.core.grid import Grid
from regpipe.core.volume import Volume, find_bounding_box
from regpipe.data.registration import RegisteredScan

STRIDE_2 = (slice(None, None, 2),) * 3
_SPACING_MM = 2
_MARGIN_VOXELS = 6
_DEPTH_SIGMA_MM = 5
_MIN_DEEP_FRACTION = 0.9  # about 6 mm below a flat surface


@dataclass(frozen=True, eq=False)
class ResampledScan:
    """Arrays on a coarse grid of the mean space, where a voxel holds the same tissue in every session.

    Attributes:
        scan: With that grid.
        lesion: `tumor` and any labeled resection cavity.
        image: z-scored over normal-appearing tissue.
        voxel_ml: Each voxel's volume in the session's own space.
    """

    scan: RegisteredScan
    brain: np.ndarray
    tumor: np.ndarray
    lesion: np.ndarray
    image: np.ndarray
    voxel_ml: np.ndarray

    @classmethod
    def from_scan(cls, scan: RegisteredScan, grid: Grid) -> Self:
        scan, source = replace(scan, grid=grid), scan.session.normalized
        brain, tumor, image = (
            scan.warp_to_mean(part).data for part in (source.brain_mask, scan.session.measured_tumor_mask, source.image)
        )
        lesion = scan.warp_to_mean(source.tumor_mask).data | tumor if scan.session.cavity_mask else tumor
        voxel_ml = scan.jacobian.data * grid.transform(scan.affine).voxel_ml
        return cls(scan, brain | lesion, tumor, lesion, image, voxel_ml)

    @property
    def grid(self) -> Grid:
        return self.scan.grid

    @property
    def spacing(self) -> np.ndarray:
        """In mm of the session's own space."""
        return self.grid.transform(self.scan.affine).spacing

    @property
    def head_affine(self) -> np.ndarray:
        """From the mean space to the subject's mm, without the head's position, and so the same in every session."""
        linear, affine = self.scan.affine[:3, :3], np.eye(4)
        affine[:3, :3] = find_nearest_rotation(linear).T @ linear
        return affine

    @cached_property
    def smoothed_brain(self) -> np.ndarray:
        """0.5 at the brain's surface, and 1 far below it."""
        return smooth_volume(Volume(self.brain, self.grid), _DEPTH_SIGMA_MM).data

    @cached_property
    def deep_brain(self) -> np.ndarray:
        """The brain without its surface, where the sessions' masks differ."""
        return self.brain & (self.smoothed_brain > _MIN_DEEP_FRACTION)


def build_coarse_grid(scans: Sequence[RegisteredScan]) -> Grid:
    """A grid of the mean space around the brains."""
    grid = scans[0].grid.with_spacing(_SPACING_MM)
    brains = [replace(scan, grid=grid).warped_brain.data for scan in scans]
    return grid.crop(find_bounding_box(np.any(brains, axis=0), _MARGIN_VOXELS))


def compute_lesion_distances(scans: Sequence[ResampledScan]) -> np.ndarray:
    """At every second voxel, the distance in mm from the nearest of the scans' lesions; infinite if there is none."""
    lesion = np.any([scan.lesion[STRIDE_2] for scan in scans], axis=0)
    if not lesion.any():
        return np.full(lesion.shape, np.inf)
    return ndimage.distance_transform_edt(~lesion, 2 * scans[0].spacing)
