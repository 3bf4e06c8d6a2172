"""Reading NIfTI and MGZ files, and nibabel images. The header is validated before any voxel is read."""

import struct
from math import prod
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.affines import voxel_sizes

from regpipe.core.affine import build_affine
from regpipe.core.grid import Grid, build_header_grid
from regpipe.core.volume import Volume
from regpipe.errors import InputError
from regpipe.io.images.header import build_validated_grid, check_dtype, check_shape, has_suffix, is_orthogonal
from regpipe.io.images.nifti import read_voxels
from regpipe.io.images.structures import Structures, split_channels

NIFTI_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".img", ".hdr.gz", ".img.gz")
MGH_SUFFIXES = (".mgz", ".mgh")
_MAX_DEFLATE_RATIO = 1032


def read_nibabel_file(path: Path, is_mask: bool) -> Volume | Structures:
    if has_suffix(path, MGH_SUFFIXES):
        _check_mgh(path, is_mask)
    return read_nibabel_image(nib.load(path, mmap=False), is_mask, path)


def read_nibabel_image(image: Any, is_mask: bool, path: Path | None = None) -> Volume | Structures:
    if not isinstance(image, nib.spatialimages.SpatialImage):
        raise InputError("is not a volume image")
    check_shape(image.shape, is_mask)
    check_dtype(image.get_data_dtype())
    if isinstance(image, nib.AnalyzeImage) and not isinstance(image, nib.Nifti1Pair):
        raise InputError("is an Analyze image, whose left and right are unknown; convert it to NIfTI")
    affine = _select_affine(image) if isinstance(image, nib.Nifti1Pair) else image.affine
    grid = build_validated_grid(image.shape, affine, is_mask)
    if path:
        _check_file_size(Path(image.file_map["image"].filename), prod(image.shape) * image.get_data_dtype().itemsize)
    if path and has_suffix(path, (".nii.gz",)) and isinstance(image, nib.Nifti1Image):
        return split_channels(read_voxels(image, path).T, grid)
    return split_channels(np.asarray(image.dataobj).T, grid)


def read_coded_grids(source: Any) -> dict[str, Grid]:
    """The grids of a valid image's "qform" and "sform", as far as it has them. `source` is a path or an image."""
    image = nib.load(source) if isinstance(source, Path) and has_suffix(source, NIFTI_SUFFIXES) else source
    if not isinstance(image, nib.Nifti1Pair):
        return {}
    forms = {"qform": image.get_qform(coded=True), "sform": image.get_sform(coded=True)}
    scale = np.diag([_get_mm_per_unit(image)] * 3 + [1])
    return {name: build_header_grid(image.shape, scale @ affine) for name, (affine, code) in forms.items() if code}


def has_itk_geometry(path: Path) -> bool:
    """Whether ITK reads a valid NIfTI file with the same geometry as regpipe."""
    image = nib.load(path)
    if isinstance(image.header, nib.Nifti2Header) or _get_mm_per_unit(image) != 1:
        return False
    affine = _select_affine(image)
    # ITK takes the voxel sizes from pixdim, regardless of the sform.
    has_same_spacing = np.allclose(_read_stored_spacing(image), voxel_sizes(affine), rtol=1e-4)
    return has_same_spacing and is_orthogonal(affine)


def _check_file_size(path: Path, expected_bytes: int) -> None:
    """nibabel would allocate the size that the header declares before it detects a truncated file."""
    ratio = _MAX_DEFLATE_RATIO if has_suffix(path, (".gz", ".mgz")) else 1
    if expected_bytes > ratio * path.stat().st_size:
        raise InputError(f"the file is truncated: it cannot hold the {expected_bytes:,} bytes that its header declares")


def _check_mgh(path: Path, is_mask: bool) -> None:
    """nibabel would seek past all declared voxels, and substitute a missing orientation."""
    with nib.openers.ImageOpener(path) as file:
        version, *shape, _, _, has_orientation = struct.unpack(">7ih60x", file.read(90))
    if version != 1:
        raise ValueError("it has no MGH header")
    check_shape(shape, is_mask)
    if has_orientation <= 0:
        raise InputError("the header has no orientation, so left and right are unknown")


def _select_affine(image: nib.Nifti1Pair) -> np.ndarray:
    """The qform or sform, in mm, selected as ITK does, so that ANTs interprets saved fields identically."""
    (qform, qform_code), (sform, sform_code) = image.get_qform(coded=True), image.get_sform(coded=True)
    if not qform_code and not sform_code:
        raise InputError("the header has neither qform nor sform, so left and right are unknown")
    if qform_code and sform_code and np.linalg.det(qform) * np.linalg.det(sform) < 0:
        raise InputError("the header's qform and sform disagree about left and right")
    prefers_sform = not qform_code or (sform_code == nib.nifti1.xform_codes["scanner"] and is_orthogonal(sform))
    has_valid_qform = qform_code and (_read_stored_spacing(image) > 0).all()
    if not prefers_sform and not has_valid_qform:
        raise InputError("the header's voxel sizes are not all positive, so left and right are ambiguous")
    if prefers_sform and has_valid_qform and np.linalg.det(sform):
        scale = voxel_sizes(qform) / voxel_sizes(sform)  # ITK takes only the origin and the directions from the sform
        sform = sform if np.allclose(scale, 1, rtol=1e-4) else sform @ build_affine(scale)
    return np.diag([_get_mm_per_unit(image)] * 3 + [1]) @ (sform if prefers_sform else qform)


def _get_mm_per_unit(image: nib.Nifti1Pair) -> float:
    return {1: 1e3, 3: 1e-3}.get(int(image.header["xyzt_units"]) % 8, 1)


def _read_stored_spacing(image: nib.Nifti1Pair) -> np.ndarray:
    """The voxel sizes in the file. On loading, nibabel drops their signs and replaces 0 by 1."""
    holder = image.file_map.get("header", image.file_map["image"])
    if not holder.filename or not nib.is_proxy(image.dataobj):
        return image.header["pixdim"][1:4]
    with holder.get_prepare_fileobj("rb") as file:
        return type(image.header).from_fileobj(file, check=False)["pixdim"][1:4]
