"""Whether the image that was given as the FLAIR is one. Any one contrast can be registered, but their CSF differs."""

from dataclasses import replace

import numpy as np

from regpipe.core.filters import smooth_volume
from regpipe.core.volume import Volume
from regpipe.data.contrasts import PRIMARY_CONTRAST
from regpipe.data.session import NormalizedScan, Session

_SPACING_MM = 2.5
_MIN_DEEP_BRAIN_ML = 300
_MIN_CSF_CONTRAST = 2.0  # in interquartile ranges of the deep brain; a normal distribution has 1.7
_MIN_T2_TAIL_RATIO = 1.8
_MAX_T1_CORTEX_FRACTION = 0.17  # T1 has under 0.13, and FLAIR over 0.25


def check_primary_contrast(session: Session) -> Session:
    """Set `detected_contrast`, and add a warning, if what was given as the FLAIR is clearly T1- or T2-weighted."""
    if session.primary_contrast != PRIMARY_CONTRAST:
        return session
    if (contrast := _classify_contrast(session.normalized)) == PRIMARY_CONTRAST:
        return session
    message = f"its primary image is {contrast.upper()}-weighted, not a FLAIR, and is processed as such"
    return replace(session, detected_contrast=contrast).add_issue("primary_contrast", message)


def _classify_contrast(scan: NormalizedScan) -> str:
    """T2 has bright CSF. T1 has dark CSF, and a cortex that is darker than white matter. The default is FLAIR."""
    strides = np.maximum(_SPACING_MM / 1.2 / scan.image.grid.spacing, 1).astype(int)
    image, brain, tumor = (part.subsample(strides) for part in (scan.image, scan.brain_mask, scan.tumor_mask))
    grid, normal = image.grid.with_spacing(np.maximum(image.grid.spacing, _SPACING_MM)), brain.data & ~tumor.data
    sums, weights, brain_fraction = (
        smooth_volume(image.with_data(data), 0.8, grid).data for data in (image.data * normal, normal, brain.data)
    )

    def smooth_array(data: np.ndarray, sigma_mm: float) -> np.ndarray:
        return smooth_volume(Volume(data, grid), sigma_mm).data

    values, is_normal = sums / (weights + 1e-6), weights > 0.9
    is_deep = is_normal & (smooth_array(brain_fraction, 4) > 0.97)
    if is_deep.sum() * grid.voxel_ml < _MIN_DEEP_BRAIN_ML:
        return PRIMARY_CONTRAST
    low, high = np.percentile(values[is_normal], [25, 90])
    is_tissue = is_normal & (values > low) & (values < high)
    values -= smooth_array(values * is_tissue, 15) / (smooth_array(is_tissue, 15) + 1e-6)  # removes the bias field

    darkest, lower, median, upper = np.percentile(values[is_deep], [1, 25, 50, 75])
    # CSF is in every octant of the brain, unlike a lesion that no mask covers.
    indices = np.argwhere(is_deep)
    octants = (indices > np.median(indices, axis=0)) @ (1, 2, 4)
    brightest = np.percentile([np.percentile(values[is_deep][octants == k], 99) for k in np.unique(octants)], 25)
    if brightest - median > _MIN_T2_TAIL_RATIO * (median - darkest):
        return "t2"
    is_csf = is_normal & (values < (darkest + median) / 2)
    proximity = smooth_array(is_csf | (brain_fraction < 0.5), 3)
    white, cortex = values[is_normal & (proximity < 0.01)], values[is_normal & ~is_csf & (abs(proximity - 0.21) < 0.13)]
    if median - darkest < _MIN_CSF_CONTRAST * (upper - lower) or not white.size or not cortex.size:
        return PRIMARY_CONTRAST
    return "t1" if np.mean(cortex > np.median(white)) < _MAX_T1_CORTEX_FRACTION else PRIMARY_CONTRAST
