"""Distinguishing label maps from intensity images by their values."""

from typing import Literal

import numpy as np

_MAX_CLASS_COUNT = 8  # masks and tissue classes
_MAX_VALUE_COUNT = 64
_MIN_EQUAL_FRACTION = 0.3
_MIN_REGION_EQUAL_FRACTION = 0.6
_MAX_CONSECUTIVE_FRACTION = 0.6
_INTEGER_TOLERANCE = 1e-4  # the rounding error of a label that is stored with a scl_slope


def is_label_map(data: np.ndarray) -> bool:
    """Whether a volume can be a label map: it has few values, or integers that often equal their neighbor."""
    values, counts = np.unique(data, return_counts=True)
    if len(values) <= _MAX_VALUE_COUNT:
        return True
    if (values != np.rint(values)).any():
        return False
    foreground = data[..., 1:] != values[counts.argmax()]
    is_equal = foreground & (data[..., 1:] == data[..., :-1])
    return bool(np.count_nonzero(is_equal) >= _MIN_EQUAL_FRACTION * np.count_nonzero(foreground))


def classify_volume(data: np.ndarray) -> Literal["labels", "intensities", "ambiguous"]:
    """Non-integer values are intensities. Integers are ambiguous if they can be labels but do not form regions."""
    values = np.unique(data)
    if data.dtype.kind == "f":
        integers = np.rint(values)
        if abs(values - integers).max() > _INTEGER_TOLERANCE or not np.diff(integers).all():
            return "intensities"
        data, values = np.rint(data), integers
    if len(values) <= _MAX_CLASS_COUNT:
        return "labels"
    if not is_label_map(data):
        return "intensities"
    return "labels" if _has_regions(np.searchsorted(values, _drop_repeated_slices(data))) else "ambiguous"


def _drop_repeated_slices(data: np.ndarray) -> np.ndarray:
    """Undo any upsampling by repetition, which makes a scan as piecewise constant as an atlas."""
    for axis in range(data.ndim):
        slices = np.moveaxis(data, axis, 0)
        data = data.compress([True, *(slices[1:] != slices[:-1]).any(axis=(1, 2))], axis)
    return data


def _has_regions(ranks: np.ndarray) -> bool:
    """Whether most values fill solid regions. The levels of a quantized map are thin, or border the next level."""
    voxel_counts = np.bincount(ranks.ravel())
    boundary_counts, step_count, consecutive_count = np.zeros(len(voxel_counts)), 0, 0
    for axis in range(ranks.ndim):
        slices = np.moveaxis(ranks, axis, 0)
        is_boundary = slices[1:] != slices[:-1]
        first, second = slices[:-1][is_boundary], slices[1:][is_boundary]
        boundary_counts += np.bincount(np.concatenate([first, second]), minlength=len(voxel_counts))
        step_count += len(first)
        consecutive_count += int(np.count_nonzero(abs(first - second) == 1))
    equal_fraction = 1 - np.median(boundary_counts / (2 * ranks.ndim * voxel_counts))
    return bool(
        equal_fraction >= _MIN_REGION_EQUAL_FRACTION and consecutive_count <= _MAX_CONSECUTIVE_FRACTION * step_count
    )
