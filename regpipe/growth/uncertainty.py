"""Sources of error that are measured in the scans."""

from collections.abc import Sequence

import numpy as np

from regpipe.core.filters import smooth_volume
from regpipe.core.volume import Volume
from regpipe.growth.region import LesionRegion
from regpipe.growth.resampled_scan import ResampledScan

Z_95 = 1.96
"""The half-width of a 95% interval, in standard errors."""

_MIN_CONTROL_DISTANCE_MM = 13
_MIN_CONTROL_OVERLAP = 0.7  # relative to the position with the most normal tissue
_AREA_SIGMA_MM = 2


def measure_control_error_ml(
    scans: Sequence[ResampledScan],
    csf_fractions: Sequence[np.ndarray],
    distances_mm: np.ndarray,
    tissue_strain: float,
    region: LesionRegion,
) -> float:
    """The error from registration and distortion: the RMS gain of `region`, translated all over the normal tissue.

    `distances_mm` are from `compute_lesion_distances`. The error is infinite if no normal tissue remains.
    """
    grid, common_brain = scans[0].grid, scans[0].brain & scans[1].brain
    coarse_grid = Volume(common_brain, grid).subsample(np.full(3, 2)).grid
    first_ml, later_ml = ((1 - csf) * scan.voxel_ml for scan, csf in zip(scans, csf_fractions, strict=True))
    weight = np.zeros(grid.shape, np.float32)
    weight[region.box] = region.weight

    def downsample(values: np.ndarray) -> np.ndarray:
        return smooth_volume(Volume(values * common_brain, grid), grid.spacing, coarse_grid).data

    kernel = downsample(weight)
    spectrum = np.fft.rfftn(kernel).conj()

    def correlate(values: np.ndarray) -> np.ndarray:
        controls = downsample(values) * (distances_mm > _MIN_CONTROL_DISTANCE_MM)
        return np.fft.irfftn(np.fft.rfftn(controls) * spectrum, kernel.shape, (0, 1, 2))

    overlaps = correlate(np.ones_like(weight))
    gains_ml = 8 * correlate(later_ml - first_ml - tissue_strain * (first_ml + later_ml) / 2)
    if not (is_control := overlaps > max(_MIN_CONTROL_OVERLAP * overlaps.max(), 1e-3)).any():
        return np.inf
    variance = np.mean(gains_ml[is_control] ** 2 / overlaps[is_control]) * kernel.sum()  # it grows with the volume
    return float(np.sqrt(variance))


def measure_surface_area_mm2(mask: np.ndarray, scan: ResampledScan, region: LesionRegion) -> float:
    """The area in `scan`'s own space of a mask on `region.grid`, as the total variation of the smoothed mask."""
    smoothed = smooth_volume(Volume(mask, region.grid), _AREA_SIGMA_MM).data
    slopes = np.linalg.norm(np.gradient(smoothed), axis=0)
    return float(np.sum(slopes * np.cbrt(1000 * scan.voxel_ml[region.box]) ** 2))
