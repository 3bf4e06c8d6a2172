"""The volume that a tumor has added to the brain between two sessions.

Registration has no data inside the lesion, where its field spreads the tumor's expansion over the infiltrated rim and
beyond. But CSF is not infiltrated, and normal tissue barely changes volume, so the solid volume that a region around
the lesion gains is the tumor's. Every step treats both sessions alike, so swapping them negates the result.
"""

import math
from dataclasses import dataclass

import numpy as np

from regpipe.growth.region import NEAR_BAND_MM, OUTER_BAND_MM, LesionRegion, find_lesion_region
from regpipe.growth.resampled_scan import STRIDE_2, ResampledScan, compute_lesion_distances
from regpipe.growth.uncertainty import measure_control_error_ml, measure_surface_area_mm2

# These are calibrated with benchmarks/growth.py.
_EXTRAPOLATION = 1.25  # from the near band into the rim, in units of the distance between the bands
# Standard errors, as fractions of what they apply to.
_MODEL_ERROR = 0.1  # of the expansion: strain inside the later mask cannot be observed
_RIM_ERROR = 0.5  # of the rim's extrapolated gain
_SURFACE_ERROR = 0.5  # of the gain that only the brain masks show
_CONTROL_ERROR = 1.1  # of the control regions' RMS gain, which few independent regions determine
_MAX_BOUNDARY_ERROR_MM = 0.16  # larger changes in the control regions are deformation, which is measured correctly


@dataclass(frozen=True, eq=False)
class Expansion:
    """Volumes in ml, by component of `region`.

    Attributes:
        first_ml, later_ml: The two tumors.
        expansion_ml: What the tumor has added.
        swelling_ml: What the tissue around it has added, beyond `tissue_strain`.
        rim_ml: The region's tissue that is not tumor in both sessions.
        tissue_strain: The relative change in the volume of tissue far from the lesion.
        solid_fractions: (2, *region.grid.shape); 0 in CSF, in a cavity and outside the brain.
        areas_mm2: The two tumors' surface areas.
        standard_error_ml: That of the sum of `expansion_ml`.
    """

    region: LesionRegion
    first_ml: np.ndarray
    later_ml: np.ndarray
    expansion_ml: np.ndarray
    swelling_ml: np.ndarray
    rim_ml: np.ndarray
    tissue_strain: float
    solid_fractions: np.ndarray
    areas_mm2: tuple[float, ...]
    standard_error_ml: float


def measure_expansion(scans: list[ResampledScan], csf_fractions: list[np.ndarray]) -> Expansion | None:
    """Each list has the first and the later session. None if both tumor masks are empty."""
    if not (region := find_lesion_region(scans)):
        return None
    box, distance_mm, total = region.box, region.distance_mm, region.sum_components
    brains, tumors = np.stack([scan.brain[box] for scan in scans]), np.stack([scan.tumor[box] for scan in scans])
    voxel_ml = np.stack([scan.voxel_ml[box] for scan in scans])
    first_ml, later_ml = total(tumors[0] * voxel_ml[0]), total(tumors[1] * voxel_ml[1])

    # Where the lesion reaches the brain's surface, only the masks show that surface's displacement.
    common_brain = brains.all(axis=0)
    solid = (common_brain | (brains & region.near_lesion)) * (1 - np.stack([csf[box] for csf in csf_fractions]))
    voxel_gain_ml = solid[1] * voxel_ml[1] - solid[0] * voxel_ml[0]

    # Pressure, atrophy and scanner calibration change the volume of all tissue slightly.
    distances_mm, mean_ml = compute_lesion_distances(scans), voxel_ml.mean(axis=0)
    tissue_strain = _measure_tissue_strain(scans, csf_fractions, distances_mm)
    rim = region.weight * solid.min(axis=0) * ~tumors.all(axis=0)
    rim_ml, excess_ml = total(rim * mean_ml), voxel_ml[1] - voxel_ml[0] - tissue_strain * mean_ml
    gain_ml = total(region.weight * voxel_gain_ml) - tissue_strain * rim_ml

    def measure_excess_strain(band_mm: tuple[int, ...]) -> np.ndarray:
        band = np.interp(distance_mm, band_mm, (0, 1, 1, 0)) * (solid == 1).all(axis=0)
        return divide_or_zero(total(band * excess_ml), total(band * mean_ml))

    # Edema and compressible tissue dilate the rim too. Its strain is extrapolated inward from two registered bands.
    near_strain, outer_strain = map(measure_excess_strain, (NEAR_BAND_MM, OUTER_BAND_MM))
    rim_gain_ml = rim_ml * (near_strain + _EXTRAPOLATION * (near_strain - outer_strain))

    # The field errs by spreading gain outward, so the rim has swollen by at most what the field shows there.
    swelling_ml = _clip_toward_zero(rim_gain_ml, _clip_toward_zero(total(rim * excess_ml), gain_ml))
    expansion_ml = (gain_ml - swelling_ml).clip(-first_ml, later_ml)

    areas_mm2 = tuple(measure_surface_area_mm2(scan.tumor[box], scan, region) for scan in scans)
    lesion_area_mm2 = max(measure_surface_area_mm2(scan.lesion[box], scan, region) for scan in scans)
    control_error_ml = measure_control_error_ml(scans, csf_fractions, distances_mm, tissue_strain, region)
    standard_error_ml = math.hypot(
        min(_CONTROL_ERROR * control_error_ml, _MAX_BOUNDARY_ERROR_MM * lesion_area_mm2 / 1000),
        _MODEL_ERROR * np.linalg.norm(expansion_ml),
        _RIM_ERROR * rim_gain_ml.sum(),
        _SURFACE_ERROR * (region.weight * voxel_gain_ml)[~common_brain].sum(),
    )
    return Expansion(
        region=region,
        first_ml=first_ml,
        later_ml=later_ml,
        expansion_ml=expansion_ml,
        swelling_ml=swelling_ml,
        rim_ml=rim_ml,
        tissue_strain=tissue_strain,
        solid_fractions=solid,
        areas_mm2=areas_mm2,
        standard_error_ml=standard_error_ml,
    )


def divide_or_zero(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    return np.divide(numerators, denominators, out=np.zeros_like(numerators), where=denominators > 0)


def _clip_toward_zero(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Clip each value to between 0 and its limit, which may have either sign."""
    return values.clip(np.minimum(limits, 0), np.maximum(limits, 0))


def _measure_tissue_strain(
    scans: list[ResampledScan], csf_fractions: list[np.ndarray], distances_mm: np.ndarray
) -> float:
    """The median change in volume over the mean volume, in the half of the deep tissue farthest from the lesion."""
    is_tissue = distances_mm > 0
    for scan, csf in zip(scans, csf_fractions, strict=True):
        is_tissue &= scan.deep_brain[STRIDE_2] & (csf[STRIDE_2] == 0)
    if not is_tissue.any():
        return 0.0
    is_tissue &= distances_mm >= np.median(distances_mm[is_tissue])
    first_ml, later_ml = (scan.voxel_ml[STRIDE_2][is_tissue] for scan in scans)
    return float(np.median(2 * (later_ml - first_ml) / (first_ml + later_ml)))
