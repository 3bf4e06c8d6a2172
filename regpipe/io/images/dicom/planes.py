"""Assembling parallel planes into a volume, from the position of every plane.

`axes` is a 4x4 affine from (column, row, offset in mm along the unit normal) to RAS mm.
"""

from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np
from nibabel.affines import from_matvec
from pydicom import Dataset

from regpipe.core.affine import build_affine
from regpipe.core.grid import Grid
from regpipe.errors import InputError
from regpipe.io.images.dicom.files import get_frame_value
from regpipe.io.images.header import build_validated_grid, check_shape
from regpipe.io.images.itk import RAS_TO_LPS

type FrameAttributes = tuple[tuple[float, ...], tuple[float, ...], tuple[float, ...]]
"""A plane's position and orientation in LPS, and its pixel spacing. Each is empty if the header lacks it."""

POSITION_TOLERANCE = 0.1
"""As a fraction of the spacing."""
MAX_GAP_RATIO = 1.5
"""Planes are missing from a gap that exceeds the spacing by this factor."""
SAME_PLANE_MM = 0.05
_MIN_UNIFORM_GAPS = 3


def get_frame_attributes(dataset: Dataset, frame: Dataset) -> FrameAttributes:
    def get_floats(group: str, keyword: str) -> tuple[float, ...]:
        return tuple(map(float, get_frame_value(dataset, frame, group, keyword) or ()))

    return (
        get_floats("PlanePositionSequence", "ImagePositionPatient"),
        get_floats("PlaneOrientationSequence", "ImageOrientationPatient"),
        get_floats("PixelMeasuresSequence", "PixelSpacing"),
    )


def get_slice_measures(dataset: Dataset, frame: Dataset) -> tuple[float, float]:
    """SpacingBetweenSlices and SliceThickness in mm, each 0 if absent."""
    spacing, thickness = (
        abs(float(get_frame_value(dataset, frame, "PixelMeasuresSequence", keyword) or 0))
        for keyword in ("SpacingBetweenSlices", "SliceThickness")
    )
    return spacing, thickness


def build_axes(frames: Sequence[FrameAttributes]) -> tuple[np.ndarray, np.ndarray]:
    """The `axes` that all `frames` share, and the (n, 3) RAS position of each one's first pixel."""
    positions, orientations, spacings = zip(*frames, strict=True)
    if [set(map(len, values)) for values in (positions, orientations, spacings)] != [{3}, {6}, {2}]:
        raise InputError("its DICOM headers lack position, orientation or pixel spacing, so left and right are unknown")
    if np.ptp(np.hstack([orientations, spacings]), axis=0).max() > 0.01:
        raise InputError("its slices differ in orientation or pixel spacing")
    directions, points = np.reshape(orientations[0], (2, 3)) * RAS_TO_LPS, np.multiply(positions, RAS_TO_LPS)
    normal = np.cross(*directions)
    if not (abs(np.linalg.norm(normal) - 1) < 0.01 and min(spacings[0]) > 0 and np.isfinite(points).all()):
        raise InputError("the header's voxel sizes or directions are not valid")
    matrix = np.column_stack([*(directions.T * spacings[0][::-1]).T, normal / np.linalg.norm(normal)])
    return from_matvec(matrix, points[0]), points


def group_offsets(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct planes' offsets in increasing order, and the index of each of `offsets` among them."""
    order = np.argsort(offsets)
    indices = np.empty(len(offsets), int)
    indices[order] = np.cumsum(np.diff(offsets[order], prepend=offsets.min()) > SAME_PLANE_MM)
    return np.bincount(indices, offsets) / np.bincount(indices), indices


def is_evenly_spaced(offsets: np.ndarray) -> bool:
    spacing, first = np.polyfit(np.arange(len(offsets)), offsets, 1)
    return abs(offsets - first - spacing * np.arange(len(offsets))).max() <= POSITION_TOLERANCE * spacing


def stack_planes(
    planes: np.ndarray, offsets: np.ndarray, axes: np.ndarray, use_nearest: bool = False
) -> tuple[np.ndarray, Grid]:
    """Put (..., n, rows, columns) `planes` at n >= 2 increasing `offsets` on a grid, resampling them if uneven."""
    if is_even := is_evenly_spaced(offsets):
        count, (spacing, first) = len(offsets), np.polyfit(np.arange(len(offsets)), offsets, 1)
    else:
        count = round(np.ptp(offsets) / np.diff(offsets).min()) + 1
        spacing, first = np.ptp(offsets) / (count - 1), offsets[0]
    shape = (planes.shape[-1], planes.shape[-2], count)
    check_shape(shape, is_mask=True)
    grid = build_validated_grid(shape, axes @ build_affine((1, 1, spacing), (0, 0, first)), is_mask=True)
    if is_even:
        return planes, grid
    positions = np.interp(first + spacing * np.arange(count), offsets, np.arange(len(offsets)))
    if use_nearest or planes.dtype == bool:
        return np.take(planes, np.rint(positions).astype(int), axis=-3), grid
    lower = np.minimum(positions.astype(int), len(offsets) - 2)
    weights = (positions - lower).astype(np.float32)[:, None, None]
    return np.take(planes, lower, axis=-3) * (1 - weights) + np.take(planes, lower + 1, axis=-3) * weights, grid


def insert_empty_planes(
    offsets: np.ndarray, default_spacing: float, is_declared: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Restore the planes that a mask omits because they are empty, and add one at each end.

    Args:
        offsets: Of the stored planes, increasing.
        default_spacing: Used if the gaps leave the spacing open.
        is_declared: Whether `default_spacing` is the file's own slice spacing, which holds if it fits every gap.

    Returns:
        The offsets of all planes, and the index of each stored plane among them.
    """
    gaps, spacing = np.diff(offsets), default_spacing
    is_contiguous = np.zeros(len(gaps), bool)
    multiples = np.maximum(np.rint(gaps / spacing), 1)
    if len(gaps) and not (is_declared and abs(gaps / spacing - multiples).max() <= POSITION_TOLERANCE):
        smallest = gaps[gaps < MAX_GAP_RATIO * gaps.min()]
        if len(smallest) > 1 or smallest[0] < MAX_GAP_RATIO * spacing:
            spacing = np.median(smallest)
        # A run of equal, wider gaps is a section with thicker slices.
        runs = [len(list(run)) for _, run in groupby(np.rint(gaps / spacing))]
        is_contiguous = np.repeat(runs, runs) >= _MIN_UNIFORM_GAPS
    counts = np.where(is_contiguous, 1, np.maximum(np.rint(gaps / spacing), 1)).astype(int)
    check_shape((1, 1, counts.sum() + 1), is_mask=True)
    sections = [
        np.linspace(*ends, count, endpoint=False) for ends, count in zip(pairwise(offsets), counts, strict=True)
    ]
    inner = np.concatenate([*sections, offsets[-1:]])
    steps = np.diff(inner)[[0, -1]] if len(gaps) else (spacing, spacing)
    return np.concatenate([inner[:1] - steps[0], inner, inner[-1:] + steps[1]]), np.cumsum([1, *counts])
