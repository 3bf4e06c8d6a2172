"""Where the lesion has expanded, infiltrated and regressed between two sessions, given how much it has expanded."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from regpipe.core.filters import smooth_volume
from regpipe.core.volume import Volume, find_bounding_box
from regpipe.data.registration import RegisteredScan
from regpipe.growth.expansion import Expansion, divide_or_zero
from regpipe.growth.region import LesionRegion
from regpipe.growth.resampled_scan import ResampledScan

MIN_VOLUME_RATIO = 0.02

_PRIOR_SIGMA_MM = 5
_PRIOR_WEIGHT = 0.1
_SCORE_BOUNDS = (-1, 3)  # below and above every score


@dataclass(frozen=True, eq=False)
class LesionModel:
    """All connected components of the lesion. The arrays and volumes lie on the grid of `region`.

    Attributes:
        turnover_ml: The smaller of infiltration and regression.
        tumor_ratio: The propagated tumor's later volume over its first, in the nearest component.
        tissue_ratio: The same ratio for the tissue around it, and for a new component as a whole.
        tissue_weight: How far `tissue_ratio` replaces the registration's ratio, from 0 to 1.
        infiltration_threshold: The later tumor is infiltration where the first's `warp_tumor_fraction` is below this.
        regression_threshold: The same with the sessions swapped.
    """

    region: LesionRegion
    turnover_ml: float
    tumor_ratio: Volume
    tissue_ratio: np.ndarray
    tissue_weight: np.ndarray
    infiltration_threshold: Volume
    regression_threshold: Volume


class _Tumor(NamedTuple):
    """One session's tumor in the region.

    Attributes:
        voxel_ml: Its volume in each voxel, in the session's own space.
        fluid_fraction: CSF or background, which a tumor fills or vacates by expansion alone.
    """

    fraction: np.ndarray
    voxel_ml: np.ndarray
    fluid_fraction: np.ndarray


def fit_lesion_model(before: ResampledScan, after: ResampledScan, direct: Expansion, total_ml: float) -> LesionModel:
    """`total_ml` is the expansion after the series' adjustment, which the components share by their size."""
    region, labels, total = direct.region, direct.region.labels, direct.region.sum_components
    first, later = (
        _Tumor(
            warp_tumor_fraction(replace(scan.scan, grid=region.grid)),
            scan.tumor[region.box] * scan.voxel_ml[region.box],
            ~scan.tumor[region.box] * (1 - solid_fraction),
        )
        for scan, solid_fraction in zip((before, after), direct.solid_fractions, strict=True)
    )
    first_ml, later_ml = direct.first_ml, direct.later_ml
    size_fractions = divide_or_zero(first_ml + later_ml, np.sum(first_ml + later_ml))
    expansion_ml = direct.expansion_ml + size_fractions * (total_ml - direct.expansion_ml.sum())
    net_ml = later_ml - first_ml - expansion_ml

    # Where the field has too little expansion, the masks' overlap shows too much infiltration, and the reverse.
    infiltration_ml, regression_ml = (
        total(tumor.voxel_ml * (other.voxel_ml == 0) * (1 - other.fluid_fraction))
        for tumor, other in ((later, first), (first, later))
    )
    turnover_ml = np.minimum(infiltration_ml - net_ml.clip(0), regression_ml - (-net_ml).clip(0)).clip(0)
    infiltration_ml, regression_ml = turnover_ml + net_ml.clip(0), turnover_ml + (-net_ml).clip(0)

    # Thresholding an interpolated mask moves its boundary by half a voxel at most. The prior extends that range.
    prior = _PRIOR_WEIGHT * smooth_volume(Volume(first.fraction + later.fraction, region.grid), _PRIOR_SIGMA_MM).data

    def fit_threshold(tumor: _Tumor, other: _Tumor, volumes_ml: np.ndarray) -> Volume:
        offset = prior + other.fluid_fraction
        thresholds = _fit_thresholds(other.fraction + offset, tumor.voxel_ml, labels, volumes_ml)
        return Volume((thresholds[labels] - offset).astype(np.float32), region.grid)

    tumor_ratios = (1 + divide_or_zero(expansion_ml, first_ml)).clip(MIN_VOLUME_RATIO).astype(np.float32)
    tissue_ratios = 1 + direct.tissue_strain + divide_or_zero(direct.swelling_ml, direct.rim_ml)
    is_new = (first_ml == 0)[labels] & (later.voxel_ml > 0)
    new_ratios = 1 + divide_or_zero(expansion_ml, total(is_new * before.voxel_ml[region.box]))
    return LesionModel(
        region=region,
        turnover_ml=float(min(infiltration_ml.sum(), regression_ml.sum())),
        tumor_ratio=Volume(tumor_ratios[labels], region.grid),
        tissue_ratio=np.where(is_new, new_ratios[labels], tissue_ratios[labels]),
        tissue_weight=np.where(is_new, 1, region.weight * direct.solid_fractions.min(axis=0)),
        infiltration_threshold=fit_threshold(later, first, infiltration_ml),
        regression_threshold=fit_threshold(first, later, regression_ml),
    )


def warp_tumor_fraction(scan: RegisteredScan) -> np.ndarray:
    """The tumor mask on `scan.grid`, linearly interpolated and not thresholded."""
    tumor = scan.session.measured_tumor_mask
    if not tumor.data.any():
        return np.zeros(scan.grid.shape, np.float32)
    tumor = tumor.crop(find_bounding_box(tumor.data, margin=1))
    return scan.warp_to_mean(tumor.with_data(tumor.data.astype(np.float32))).data


def _fit_thresholds(scores: np.ndarray, voxel_ml: np.ndarray, labels: np.ndarray, volumes_ml: np.ndarray) -> np.ndarray:
    """For each label, the threshold below which its voxels sum to its entry of `volumes_ml`."""
    thresholds = np.full(len(volumes_ml), _SCORE_BOUNDS[0], float)
    for label, indices in ndimage.value_indices(np.where(voxel_ml > 0, labels, -1), ignore_value=-1).items():
        order = np.argsort(scores[indices])
        sorted_ml = voxel_ml[indices][order]
        ranks_ml = np.cumsum(sorted_ml) - sorted_ml / 2
        thresholds[label] = np.interp(volumes_ml[label], ranks_ml, scores[indices][order], *_SCORE_BOUNDS)
    return thresholds
