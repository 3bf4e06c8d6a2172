"""Reading DICOM Segmentation objects: binary, fractional or label map."""

from pathlib import Path

import numpy as np
from pydicom import Dataset

from regpipe.core.affine import apply_affine, build_affine
from regpipe.core.grid import Grid
from regpipe.errors import InputError
from regpipe.io.images.dicom.files import get_frame_value, read_frames
from regpipe.io.images.dicom.planes import (
    POSITION_TOLERANCE,
    build_axes,
    get_frame_attributes,
    get_slice_measures,
    group_offsets,
    insert_empty_planes,
    stack_planes,
)
from regpipe.io.images.header import check_shape
from regpipe.io.images.structures import Structures


def read_segmentation(path: Path, header: Dataset) -> Structures:
    """Frames may come in any order, be omitted where empty, and be cropped differently."""
    if "ConcatenationUID" in header:
        raise InputError("is one part of a concatenated segmentation; export it as a single file")
    frames = header.get("PerFrameFunctionalGroupsSequence") or [header]
    axes, points = build_axes([get_frame_attributes(header, frame) for frame in frames])
    coordinates = apply_affine(np.linalg.inv(axes), points.T)
    starts = np.rint(coordinates[:2]).astype(int)
    if abs(coordinates[:2] - starts).max() > 2 * POSITION_TOLERANCE:
        raise InputError("its frames are not stacked along their normal, as with a gantry tilt")
    axes = axes @ build_affine(shift=(*starts.min(axis=1), 0))
    starts -= starts.min(axis=1, keepdims=True)
    stored_offsets, stored_indices = group_offsets(coordinates[2])
    declared, thickness = get_slice_measures(header, frames[0])
    if not (declared or thickness or len(stored_offsets) > 1):
        raise InputError("has frames at one position and no slice thickness, so their volume is unknown")
    default_spacing = declared or thickness or np.diff(stored_offsets).min()
    offsets, indices = insert_empty_planes(stored_offsets, default_spacing, bool(declared))
    shape = (len(offsets), header.Rows + starts[1].max(), header.Columns + starts[0].max())

    def read_fractions(numbers: list[int]) -> tuple[np.ndarray, Grid]:
        check_shape((*shape[:2], shape[2] * len(numbers)), is_mask=True)
        pixels = _read_pixel_fractions(path, header)
        planes = np.zeros((len(numbers), *shape), pixels.dtype if pixels.dtype.kind == "f" else bool)
        for frame, values, index, (column, row) in zip(frames, pixels, indices[stored_indices], starts.T, strict=True):
            segment = get_frame_value(header, frame, "SegmentIdentificationSequence", "ReferencedSegmentNumber")
            for target, number in zip(planes[:, index, row:, column:], numbers, strict=True):
                window = target[: header.Rows, : header.Columns]
                if header.SegmentationType == "LABELMAP":
                    window |= values == number
                elif int(segment) == number:
                    np.maximum(window, values, out=window)
        return stack_planes(planes, offsets, axes)

    # In a label map, the background has a segment of its own.
    background = (0, header.get("PixelPaddingValue")) if header.SegmentationType == "LABELMAP" else ()
    segments = (segment for segment in header.SegmentSequence if segment.SegmentNumber not in background)
    return Structures({int(s.SegmentNumber): str(s.get("SegmentLabel") or "") for s in segments}, read_fractions)


def _read_pixel_fractions(path: Path, header: Dataset) -> np.ndarray:
    """Booleans or float32 fractions, or for a label map the segment numbers."""
    pixels = read_frames(path)
    if header.SegmentationType == "LABELMAP":
        return pixels
    # Public archives have FRACTIONAL objects with only 0 and 1, although MaximumFractionalValue is 255.
    if header.SegmentationType == "BINARY" or pixels.max() <= 1:
        return pixels > 0
    return pixels / np.float32(header.MaximumFractionalValue)
