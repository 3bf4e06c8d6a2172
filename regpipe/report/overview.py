"""A series on one coarse grid of the mean space: what a page may show, and which slices to inspect first."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from regpipe.core.affine import apply_affine
from regpipe.core.grid import Grid
from regpipe.core.kernels.cpu.holes import fill_holes
from regpipe.core.morphology import dilate_mask
from regpipe.core.resampling import resample_volume, warp_volume
from regpipe.core.threads import parallel_map
from regpipe.core.volume import Volume, find_bounding_box
from regpipe.data.registration import RegisteredScan

VISIBLE_MARGIN_MM = 5  # outside the brain masks: shows tissue that they omit, but not the face

_SPACING_MM = 2
_MARGIN_VOXELS = 4
_ONE_VOXEL = np.ones(3, int)


class WorstPoints(NamedTuple):
    """RAS points of the mean space, each in the axial slice where one session differs most from others.

    Attributes:
        other_index: The session that `tumor` and `alignment` compare with: the previous one, or the second.
        brain_mismatch_ml: The regions at least 6 mm thick that the brain mask lacks, or that only this mask has.
        tumor: None if the session has neither tumor nor non-corresponding tissue.
    """

    other_index: int
    brain: np.ndarray
    brain_mismatch_ml: float
    tumor: np.ndarray | None
    alignment: np.ndarray


@dataclass(frozen=True, eq=False)
class Overview:
    """Each list has one item per scan. The arrays lie on `grid`, which encloses the brains with a margin.

    Attributes:
        brains: Aligned linearly only, as a deformation could hide a mask's error.
        lesions: The registered tumor mask; or else the non-corresponding tissue; or else empty.
        images: The registered z-scores.
        voxel_ml: A voxel's true volume in the session, which differs from that in ICBM space.
    """

    grid: Grid
    brains: list[np.ndarray]
    lesions: list[np.ndarray]
    images: list[np.ndarray]
    voxel_ml: list[float]

    @classmethod
    def from_scans(cls, scans: Sequence[RegisteredScan]) -> Self:
        grid = scans[0].grid.with_spacing(_SPACING_MM)
        grid = grid.enclose_points(grid.get_corners(), _MARGIN_VOXELS * _SPACING_MM)
        brains = parallel_map(
            lambda scan: resample_volume(scan.session.normalized.brain_mask, grid, scan.affine), scans
        )
        box = find_bounding_box(np.any([brain.data for brain in brains], axis=0), _MARGIN_VOXELS)
        cropped = grid.crop(box)

        def warp_lesion(scan: RegisteredScan) -> np.ndarray:
            if mask := scan.deformation.noncorrespondence:
                return warp_volume(mask, scan.nonlinear_field, cropped).data
            return warp_volume(scan.session.normalized.tumor_mask, scan.to_mean, cropped).data

        images = parallel_map(
            lambda scan: warp_volume(scan.session.normalized.image, scan.to_mean, cropped).data, scans
        )
        voxel_ml = [grid.transform(scan.session.calibration_affine @ scan.affine).voxel_ml for scan in scans]
        return cls(cropped, [brain.data[box] for brain in brains], parallel_map(warp_lesion, scans), images, voxel_ml)

    @cached_property
    def brain(self) -> np.ndarray:
        """The union of the brain masks, so that a region that one of them lacks is still shown."""
        return fill_holes(self._brain_counts > 0)

    def build_visible_mask(self) -> Volume:
        """`brain`, dilated by a ball. Interpolating it adds up to 1 mm to the radius."""
        radius = (VISIBLE_MARGIN_MM - 0.5) / _SPACING_MM
        padded, visible = np.pad(self.brain, int(radius)), self.brain.copy()
        for offset in product(range(2 * int(radius) + 1), repeat=3):
            if np.linalg.norm(np.subtract(offset, int(radius))) <= radius:
                visible |= padded[*map(slice, offset, np.add(offset, self.grid.shape))]
        return Volume(visible, self.grid)

    @property
    def lesion_grid(self) -> Grid:
        """1 mm voxels around all lesions."""
        lesions = np.any(self.lesions, axis=0)
        return self.grid.crop(find_bounding_box(lesions, 3) if lesions.any() else (slice(0, 2),) * 3).with_spacing(1)

    def find_lesion_point(self) -> np.ndarray:
        """A RAS point in the widest part of the lesions, or else of the brain."""
        return self._find_peak(np.sum(self.lesions, axis=0), self.brain)

    def find_worst_points(self, index: int) -> WorstPoints:
        other = index - 1 if index else 1
        brain, lesion, other_lesion = self.brains[index], self.lesions[index], self.lesions[other]
        other_counts, other_count = self._brain_counts - brain, len(self.brains) - 1
        mismatch = ((other_counts > other_count / 2) | fill_holes(brain)) & ~brain
        if other_count > 1:  # of two masks, the smaller is reported
            mismatch |= brain & (other_counts == 0)
        thick = _remove_thin_parts(mismatch)
        normal = brain & self.brains[other] & ~lesion & ~other_lesion
        return WorstPoints(
            other,
            self._find_peak(thick, mismatch, brain),
            np.count_nonzero(thick) * self.voxel_ml[index],
            self._find_peak(_remove_thin_parts(lesion ^ other_lesion), lesion) if lesion.any() else None,
            self._find_peak((self.images[index] - self.images[other]) ** 2 * normal, brain),
        )

    @cached_property
    def _brain_counts(self) -> np.ndarray:
        return np.sum(self.brains, axis=0, dtype=np.int16)

    def _find_peak(self, *candidates: np.ndarray) -> np.ndarray:
        """The RAS position of `_find_widest_index` in the first non-zero array, with the axial slice chosen first."""
        weights = next(filter(np.any, candidates), candidates[-1])
        axial_axis = int(abs(self.grid.affine[2, :3]).argmax())
        slice_index, *index = _find_widest_index(np.moveaxis(weights, axial_axis, 0))
        return apply_affine(self.grid.affine, np.insert(index, axial_axis, slice_index))


def _remove_thin_parts(difference: np.ndarray) -> np.ndarray:
    """A morphological opening, because two masks always differ along their boundary."""
    return dilate_mask(~dilate_mask(~difference, _ONE_VOXEL), _ONE_VOXEL)


def _find_widest_index(weights: np.ndarray) -> list[int]:
    """The middle maximum of the heaviest row of the heaviest slice. Unlike a centroid, it lies inside a component."""
    if weights.ndim == 1:
        maxima = np.flatnonzero(weights == weights.max())
        return [int(maxima[len(maxima) // 2])]
    (index,) = _find_widest_index(weights.sum(axis=tuple(range(1, weights.ndim))))
    return [index, *_find_widest_index(weights[index])]
