"""Label maps that were resampled as if they were intensities.

Interpolation scales a label by the fraction of the voxel that it fills, so a threshold of 0.5 would dilate every label
above 1. With one label that is undone exactly. With several it cannot be: 2 may be a label, or half of label 4.
"""

import numpy as np

from regpipe.core.morphology import dilate_mask
from regpipe.core.volume import find_bounding_box

INTEGER_TOLERANCE = 0.05  # covers the quantization of a NIfTI scale factor
_MIN_PLATEAU_FRACTION = 0.1
_MIN_PLATEAU_PURITY = 0.95  # interpolation flattens thin sheets too
_MIN_HALO_PURITY = 0.9
_HALO_SURFACE_FRACTIONS = (0.4, 0.97)


def find_single_label(data: np.ndarray) -> int | None:
    """The label of an interpolated mask that had only one: its maximum, if nearly every constant region has it."""
    from scipy import ndimage

    values = data[find_bounding_box(data >= 0.5)].astype(np.float32)
    integers = np.where(abs(values - np.rint(values)) <= INTEGER_TOLERANCE, np.rint(values), 0)
    label = np.rint(values.max())
    is_flat = ndimage.minimum_filter(integers, 2, mode="constant") == ndimage.maximum_filter(integers, 2)
    plateau_values = integers[is_flat & (integers > 0)]
    is_common = np.count_nonzero(integers == label) >= _MIN_PLATEAU_FRACTION * np.count_nonzero(values >= label / 2)
    is_unique = np.count_nonzero(plateau_values == label) > _MIN_PLATEAU_PURITY * len(plateau_values)
    return int(label) if is_common and is_unique else None


def has_rounding_halo(labels: np.ndarray) -> bool:
    """Whether rounding after interpolation has put a layer of label 1 between the background and a higher label.

    Unlike real edema, that layer is nowhere thicker than one voxel, and covers only a part of the mask's surface.
    """
    if labels.max() < 2:
        return False
    labels = labels[find_bounding_box(labels > 0, margin=1)]
    is_surface = np.any([dilate_mask(labels == 0, radii) for radii in np.eye(3, dtype=int)], axis=0) & (labels > 0)
    is_halo = is_surface & (labels == 1)
    low, high = _HALO_SURFACE_FRACTIONS
    if not low * is_surface.sum() < is_halo.sum() < high * is_surface.sum():
        return False
    return bool(dilate_mask(labels > 1, np.ones(3, int))[is_halo].mean() >= _MIN_HALO_PURITY)
