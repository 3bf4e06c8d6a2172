"""Whether a resection cavity has appeared between two sessions."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from regpipe.core.volume import find_bounding_box
from regpipe.growth.resampled_scan import STRIDE_2, ResampledScan

MIN_CAVITY_ML = 2
_MAX_NECROTIC_FRACTION = 1 / 3
_MIN_ENCLOSED_FRACTION = 0.95
_MIN_GROWTH_RATIO = 1.1
_CSF_PERCENTILE = 1
_MIN_CSF_FRACTION = 0.6  # of the contrast between tissue and CSF
_MIN_TUMOR_Z_SCORE = 0.5
_MIN_REPLACED_FRACTION = 0.15
_MIN_WIDTH_VOXELS = 3  # a sulcus that reopens as the tumor shrinks is narrower
_MARGIN_VOXELS = 8
_TOLERANCE_VOXELS = 2  # for the registration, which has no data inside the tumor


class NewFluid(NamedTuple):
    """The regions of the later session that are as dark as CSF, where the first session has hyperintense tumor.

    Attributes:
        enclosed_fraction: The part of them that lies in the later lesion and below the cortex.
        tumor_fraction: Their volume over that of the later tumor mask.
        growth_ratio: The later tumor mask's volume over the first's.
    """

    volume_ml: float = 0
    enclosed_fraction: float = 0
    tumor_fraction: float = 0
    growth_ratio: float = 1

    @property
    def is_cavity(self) -> bool:
        """Necrosis differs in that it is a minor part of a growing tumor, with no corridor to the brain's surface."""
        is_necrosis = (
            self.enclosed_fraction > _MIN_ENCLOSED_FRACTION
            and self.tumor_fraction < _MAX_NECROTIC_FRACTION
            and self.growth_ratio > _MIN_GROWTH_RATIO
        )
        return self.volume_ml >= MIN_CAVITY_ML and not is_necrosis


def measure_new_fluid(before: ResampledScan, after: ResampledScan) -> NewFluid:
    """An old cavity or a ventricle that has moved is not new, so the volume is at most the net gain in fluid."""
    normal = (before.deep_brain & after.brain & ~before.tumor & ~after.tumor)[STRIDE_2]
    if not before.tumor.any() or not normal.any():
        return NewFluid()
    box = find_bounding_box(before.tumor | after.tumor, _MARGIN_VOXELS)

    def find_fluid(scan: ResampledScan) -> np.ndarray:
        csf, tissue = np.percentile(scan.image[STRIDE_2][normal], [_CSF_PERCENTILE, 50])
        # A brain mask may omit a cavity at the surface.
        return (scan.image[box] < tissue + _MIN_CSF_FRACTION * (csf - tissue)) & (before.brain | scan.brain)[box]

    first, later, voxel_ml = find_fluid(before), find_fluid(after), after.voxel_ml[box]
    new = ndimage.binary_opening(later & ~ndimage.binary_dilation(first), np.ones((_MIN_WIDTH_VOXELS,) * 3, bool))
    labels, label_count = ndimage.label(new)
    was_tumor = before.tumor[box] & (before.image[box] > _MIN_TUMOR_Z_SCORE)
    replaced_counts, counts = (np.bincount(labels[mask], minlength=label_count + 1) for mask in (was_tumor & new, new))
    fluid = (replaced_counts > _MIN_REPLACED_FRACTION * counts)[labels]
    if not fluid.any():
        return NewFluid()
    nearby = ndimage.binary_dilation(fluid | before.tumor[box], iterations=_TOLERANCE_VOXELS)
    gain_ml = voxel_ml[later & nearby].sum() - before.voxel_ml[box][first & nearby].sum()
    volume_ml = float(min(voxel_ml[fluid].sum(), gain_ml))
    first_ml, later_ml = (float(scan.voxel_ml[scan.tumor].sum()) for scan in (before, after))
    enclosed_fraction = float((after.lesion & after.deep_brain)[box][fluid].mean())
    return NewFluid(volume_ml, enclosed_fraction, volume_ml / max(later_ml, 1e-9), later_ml / first_ml)
