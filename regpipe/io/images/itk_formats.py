"""Reading NRRD and MetaImage files. Headers are validated first, because SimpleITK substitutes a missing geometry."""

import re
import zlib
from itertools import takewhile
from math import prod
from pathlib import Path
from typing import BinaryIO

import numpy as np
from nibabel.affines import from_matvec

from regpipe.core.grid import Grid
from regpipe.core.volume import Volume
from regpipe.errors import InputError, is_out_of_memory
from regpipe.io.images.header import build_validated_grid, check_dtype, check_shape, has_suffix
from regpipe.io.images.slicer import has_segments, split_segments
from regpipe.io.images.structures import Structures, split_channels

_NRRD_SUFFIXES = (".nrrd", ".nhdr")
SUFFIXES = (*_NRRD_SUFFIXES, ".mha", ".mhd")

_ANATOMICAL_SPACES = (
    "ras",
    "las",
    "lps",
    "right-anterior-superior",
    "left-anterior-superior",
    "left-posterior-superior",
)
_MAX_HEADER_BYTES = 2**20
_CHUNK_BYTES = 2**16


def read_itk_file(path: Path, is_mask: bool) -> Volume | Structures:
    with path.open("rb") as file:
        lines = file.read(_MAX_HEADER_BYTES).decode(errors="replace").split("\n")
    if not has_suffix(path, _NRRD_SUFFIXES):
        _check_metaimage(path, lines, is_mask)
        return split_channels(*_read_channels(path, "MetaImageIO", is_mask))
    lines = list(takewhile(bool, map(str.strip, lines)))
    metadata = dict(line.split(":=", 1) for line in lines if ":=" in line)
    is_mask = is_mask or has_segments(metadata)
    _check_nrrd_header(lines, is_mask)
    channels, grid = _read_channels(path, "NrrdImageIO", is_mask)
    return split_segments(channels, grid, metadata) or split_channels(channels, grid)


def _read_channels(path: Path, image_io: str, is_mask: bool) -> tuple[np.ndarray, Grid]:
    """The voxels as (channels, *grid.shape), and their grid."""
    import SimpleITK as sitk  # noqa: N813

    try:
        image = sitk.ReadImage(path, imageIO=image_io)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise ValueError(str(error).strip().splitlines()[-1]) from None
    check_shape((*image.GetSize(), image.GetNumberOfComponentsPerPixel()) if image.GetDimension() > 2 else (), is_mask)
    axes = np.reshape(image.GetDirection(), (image.GetDimension(), -1)).astype(float) * image.GetSpacing()
    lps = from_matvec(axes[:3, :3], image.GetOrigin()[:3])
    grid = build_validated_grid(image.GetSize(), np.diag([-1, -1, 1, 1]) @ lps, is_mask)
    voxels = sitk.GetArrayFromImage(image)
    check_dtype(voxels.dtype)
    if voxels.ndim > image.GetDimension():
        voxels = np.moveaxis(voxels, -1, 0)
    return voxels.reshape(-1, *grid.shape), grid


def _check_nrrd_header(lines: list[str], is_mask: bool) -> None:
    if not lines or not lines[0].startswith("NRRD"):
        raise ValueError("it does not start with NRRD")
    fields = {field: value.strip() for field, _, value in (line.lower().partition(": ") for line in lines)}
    sizes = [int(size) for size in fields.get("sizes", "").split()]
    directions = re.findall(r"none|\(", fields.get("space directions", ""))
    if len(sizes) > 3:
        has_direction = [direction != "none" for direction in directions]
        ranks = has_direction if len(has_direction) == len(sizes) else sizes  # any axis may be the non-spatial one
        sizes = [sizes[axis] for axis in sorted(range(len(sizes)), key=ranks.__getitem__, reverse=True)]
    check_shape(sizes, is_mask)
    if fields.get("space", "").removesuffix("-time") not in _ANATOMICAL_SPACES or not directions:
        raise InputError("the header has no anatomical space with directions, so left and right are unknown")
    if "space origin" not in fields and prod(sizes) > 1:
        raise InputError("the header has no space origin")
    if set(re.findall(r"\w+", fields.get("space units", ""))) - {"mm"}:
        raise InputError("the header's space units are not mm")


def _check_metaimage(path: Path, lines: list[str], is_mask: bool) -> None:
    line_count = next((number for number, line in enumerate(lines, 1) if "ElementDataFile" in line), 0)
    fields = {field.strip(): value.strip() for field, _, value in (line.partition("=") for line in lines[:line_count])}
    if "DimSize" not in fields:
        raise ValueError("it has no MetaImage header")
    sizes, channel_count = list(map(int, fields["DimSize"].split())), int(fields.get("ElementNumberOfChannels", 1))
    check_shape([*sizes, channel_count] if len(sizes) > 2 else sizes, is_mask)
    # ITK ignores AnatomicalOrientation. Each field has synonyms.
    if fields.keys().isdisjoint(("TransformMatrix", "Rotation", "Orientation")):
        raise InputError("the header has no TransformMatrix, so left and right are unknown")
    if fields.keys().isdisjoint(("Offset", "Position", "Origin")):
        raise InputError("the header has no Offset")
    if fields.keys().isdisjoint(("ElementSpacing", "ElementSize")):
        raise InputError("the header has no ElementSpacing")
    if fields.get("CompressedData", "").lower() == "true":
        is_local = fields["ElementDataFile"].lower() == "local"
        with (path if is_local else path.parent / fields["ElementDataFile"]).open("rb") as file:
            for _ in range(line_count * is_local):
                file.readline()
            _check_compressed_data(file, prod(sizes) * channel_count)


def _check_compressed_data(file: BinaryIO, element_count: int) -> None:
    """ITK returns uninitialized voxels for a stream that is damaged, or shorter than the header declares."""
    stream, byte_count = zlib.decompressobj(wbits=47), 0  # zlib or gzip
    while not stream.eof and byte_count <= 8 * element_count and (chunk := file.read(_CHUNK_BYTES)):
        byte_count += len(stream.decompress(chunk))
    if not stream.eof or byte_count / element_count not in (1, 2, 4, 8):
        raise ValueError("its compressed data do not have the size that the header declares")
