"""Finding and opening DICOM files. File names and tags can identify the subject, so no message includes them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, uid

from regpipe.errors import InputError, is_out_of_memory
from regpipe.io.images.header import check_shape

MAX_FILES = 10_000
DAMAGED_MESSAGE = "contains a DICOM file that is truncated or damaged, or whose compression is not supported"
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")  # of a data set without a preamble, in either byte order
_MAX_FIRST_ELEMENT = 0x20

# pydicom's warnings about non-conformant values quote them.
warnings.filterwarnings("ignore", module=r"pydicom\.")


def list_dicom_files(path: Path) -> list[Path]:
    """`path` if it is a DICOM file, or those in or below a directory."""
    candidates = filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]
    if len(paths := sorted(islice(candidates, MAX_FILES + 1))) > MAX_FILES:
        raise InputError(f"contains over {MAX_FILES:,} files; give the directory of one DICOM series")
    return [path for path in paths if has_preamble(path) or _starts_with_tag(path)]


def has_preamble(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def read_dataset(path: Path, with_pixels: bool = False) -> Dataset:
    """Call within `hide_tag_values`, which must also cover every access to a tag, since those are parsed lazily."""
    dataset = pydicom.dcmread(path, stop_before_pixels=not with_pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, is_little_endian = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    return dataset


@contextmanager
def hide_tag_values() -> Iterator[None]:
    """pydicom raises arbitrary exception types, whose messages may quote the file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError | PermissionError) or is_out_of_memory(error):
            raise
        raise InputError(DAMAGED_MESSAGE) from None


def get_frame_value(dataset: Dataset, frame: Dataset, group: str, keyword: str) -> Any:
    """An attribute from a frame's functional `group`, or else from the shared one, or else from the top level."""
    groups = (frame, *dataset.get("SharedFunctionalGroupsSequence", ()))
    return next((item[group][0] for item in groups if item.get(group)), dataset).get(keyword)


def read_frames(path: Path) -> np.ndarray:
    """The stored values of a multi-frame file, as (frames, rows, columns)."""
    dataset = read_dataset(path, with_pixels=True)
    shape = (int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns)
    check_shape(shape[::-1], is_mask=True)
    padded_bytes = shape[0] * -(-dataset.Rows * dataset.Columns // 8)
    is_bit_packed = dataset.BitsAllocated == 1 and not dataset.file_meta.TransferSyntaxUID.is_compressed
    if is_bit_packed and len(dataset.PixelData) >= padded_bytes > prod(shape) // 8 + 2:
        # Contrary to the standard, some programs start each frame on a byte. pydicom would shift all but the first.
        packed = np.frombuffer(dataset.PixelData, np.uint8, padded_bytes).reshape(shape[0], -1)
        return np.unpackbits(packed, axis=1, count=prod(shape[1:]), bitorder="little").reshape(shape)
    return dataset.pixel_array.reshape(shape)


def _starts_with_tag(path: Path) -> bool:
    """Whether a file is a bare data set, which starts with one of the first elements of group 2 or 8."""
    with path.open("rb") as file:
        start = file.read(132)
    if len(start) < 132 or start[:2] not in _FIRST_GROUPS:
        return False
    return int.from_bytes(start[2:4], "little" if start[0] else "big") <= _MAX_FIRST_ELEMENT
