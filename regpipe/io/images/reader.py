"""Reading one volume from a file in any supported format, a DICOM directory or a nibabel image."""

import os
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import isal_zlib

from regpipe.core.grid import Grid
from regpipe.core.progress import logger
from regpipe.core.volume import Volume
from regpipe.errors import InputError
from regpipe.io.images import itk_formats, nibabel_formats
from regpipe.io.images.header import has_suffix
from regpipe.io.images.structures import Structures
from regpipe.io.selection import SEPARATOR, split_selection
from regpipe.io.validation import describe_missing_file

type ImageSource = "str | os.PathLike[str] | nib.spatialimages.SpatialImage"

_NIBABEL_SUFFIXES = (*nibabel_formats.NIFTI_SUFFIXES, *nibabel_formats.MGH_SUFFIXES)
READ_ERRORS: tuple[Any, ...] = (
    OSError,
    EOFError,
    KeyError,
    ValueError,
    struct.error,
    zlib.error,
    isal_zlib.error,
    nib.filebasedimages.ImageFileError,
    nib.spatialimages.HeaderDataError,
)


def get_source_path(source: ImageSource) -> Path | None:
    """The path without its selection, or None for an image in memory, whose voxels may differ from any file's."""
    return split_selection(Path(source))[0] if isinstance(source, str | os.PathLike) else None


def get_source_selection(source: ImageSource) -> tuple[str, ...]:
    return split_selection(Path(source))[1] if isinstance(source, str | os.PathLike) else ()


def read_image(source: ImageSource, name: str | None = None, on_warning: Callable[[str], None] | None = None) -> Volume:
    """One 3D image as float32, with NaN and infinity set to 0. Errors start with `name`, by default its path.

    An RT dose is in Gy. A segmentation or a structure set gives a label map of its selected structures, or of all.
    `on_warning` receives each warning, which is otherwise logged.
    """
    volume = read_volume(source, name, on_warning)
    data = volume.data
    if data.dtype == np.float64:
        data = np.where(abs(data) > np.finfo(np.float32).max, 0, data)
    return volume.with_data(data.astype(np.float32, copy=False))


def read_volume(
    source: ImageSource, name: str | None = None, on_warning: Callable[[str], None] | None = None
) -> Volume:
    """Like `read_image`, but with the file's dtype."""
    name, selection = name or str(get_source_path(source) or "image in memory"), get_source_selection(source)
    with prefix_errors(name):
        content = read_content(source, on_warning or partial(logger.warning, "%s: %s", name))
        if isinstance(content, Structures):
            return content.build_label_map(content.find_numbers(selection) or list(content.names))
        if selection:
            raise InputError(f"has no named structures to select with {SEPARATOR}")
        return content


def read_content(
    source: ImageSource, on_warning: Callable[[str], None], scan_grid: Grid | None = None
) -> Volume | Structures:
    """What `source` contains. With `scan_grid` it is read as a mask of that scan, and so may have channels."""
    path, is_mask = get_source_path(source), scan_grid is not None
    if not path:
        return nibabel_formats.read_nibabel_image(source, is_mask)
    if not path.is_dir():
        if not path.is_file():
            raise InputError(describe_missing_file(path))
        if not path.stat().st_size:
            raise InputError("the file is empty")
    if is_dicom_path(path):
        from regpipe.io.images.dicom.reader import read_dicom

        return read_dicom(path, on_warning, scan_grid)
    if has_suffix(path, itk_formats.SUFFIXES):
        return itk_formats.read_itk_file(path, is_mask)
    return nibabel_formats.read_nibabel_file(path, is_mask)


@contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Raise any failure to read an image as an `InputError` that starts with `name`."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{name}: {error}") from None
    except PermissionError:
        raise InputError(f"{name}: no permission to read it") from None
    except READ_ERRORS as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{name}: the file is truncated, damaged or not an image ({cause})") from error


def is_dicom_path(path: Path) -> bool:
    """Whether `path` can only be DICOM, which has no required suffix."""
    return path.is_dir() or not has_suffix(path, (*_NIBABEL_SUFFIXES, *itk_formats.SUFFIXES))


def is_itk_readable(path: Path) -> bool:
    """Whether ITK programs, such as antsApplyTransforms, read a valid image with the same geometry as regpipe."""
    if path.is_file() and has_suffix(path, nibabel_formats.NIFTI_SUFFIXES):
        return nibabel_formats.has_itk_geometry(path)
    return path.is_file() and has_suffix(path, itk_formats.SUFFIXES)
