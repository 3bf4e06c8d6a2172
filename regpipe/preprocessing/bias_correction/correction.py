"""Bias field correction with N4 on a downsampled image."""

import numpy as np

from regpipe.core.filters import smooth_volume, upsample_volume
from regpipe.core.intensity import estimate_black_level
from regpipe.core.volume import Volume, find_bounding_box
from regpipe.preprocessing.bias_correction.n4 import estimate_log_bias_field

_SPACING_MM = 6
_SIGMA_MM = 1.5
_ITERATION_COUNTS = (25, 25, 10)  # on B-splines of 1, 2 and 4 spans across the brain
_MIN_SAMPLE_COUNT = 100
_LESION_Z_SCORE = 1.8
_LESION_CORE_FRACTION = 0.5
_LESION_MARGIN_FRACTION = 0.02


def correct_bias(image: Volume, mask: Volume, *, exclude_lesions: bool = False) -> Volume:
    """Divide `image` by the bias field that N4 estimates in `mask`, on the same grid.

    The field's geometric mean in `mask` is 1, so intensities keep their units. If `mask` is too small for an
    estimate, `image` itself is returned. With `exclude_lesions`, large bright regions of `mask` are ignored, as N4
    would take them for bias.
    """
    if not mask.data.any():
        return image
    black_level = estimate_black_level(image.data[mask.data])
    box = find_bounding_box(mask.data)
    cropped = image.crop(box)
    positive_mask = cropped.with_data(mask.data[box] & (cropped.data > black_level))  # N4 takes logarithms
    grid = cropped.grid.with_spacing(_SPACING_MM)
    mask_fraction = smooth_volume(positive_mask, _SIGMA_MM, grid).data
    masked = cropped.with_data((cropped.data - black_level) * positive_mask.data)
    downsampled = smooth_volume(masked, _SIGMA_MM, grid).data / np.maximum(mask_fraction, 1e-3)
    is_sample = mask_fraction > 0.9
    if min(grid.shape) < 2 or is_sample.sum() < _MIN_SAMPLE_COUNT or np.ptp(np.log(downsampled[is_sample])) < 1e-3:
        return image
    if exclude_lesions:
        # A field of one span is too stiff to absorb a lesion.
        stiff_field = estimate_log_bias_field(downsampled, is_sample, _ITERATION_COUNTS[:1])
        is_normal = is_sample & ~_find_lesion_candidates(Volume(downsampled / np.exp(stiff_field), grid), is_sample)
        is_sample = is_normal if is_normal.sum() >= _MIN_SAMPLE_COUNT else is_sample
    log_field = estimate_log_bias_field(downsampled, is_sample, _ITERATION_COUNTS)
    gain = upsample_volume(Volume(np.exp(log_field[is_sample].mean() - log_field), grid), image.grid)
    return image.with_data((image.data - black_level) * gain.data + black_level)


def _find_lesion_candidates(corrected: Volume, is_sample: np.ndarray) -> np.ndarray:
    """The regions that are mostly hyperintense, and a margin. Smoothing removes thin structures such as the cortex."""
    median = np.median(corrected.data[is_sample])
    sigma = 1.48 * np.median(abs(corrected.data[is_sample] - median))
    is_bright = corrected.with_data(is_sample & (corrected.data > median + _LESION_Z_SCORE * sigma))
    is_core = corrected.with_data(smooth_volume(is_bright, _SPACING_MM).data > _LESION_CORE_FRACTION)
    return smooth_volume(is_core, _SPACING_MM).data > _LESION_MARGIN_FRACTION
