"""Validating a header before any voxel is read. Errors state only the cause; `read_volume` adds the file name."""

from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np

from regpipe.core.grid import Grid, build_header_grid
from regpipe.errors import InputError

MAX_VOXELS = 2**29
MAX_CHANNELS = 16
MIN_EXTENT_MM, MAX_EXTENT_MM = 5, 1000
MAX_OFFSET_MM = 10_000  # beyond this, a field's float32 vectors lose micrometer precision
_MIN_ORTHOGONALITY = 0.5  # the voxel volume over the product of the spacings


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def check_shape(shape: Sequence[int], is_mask: bool = False) -> None:
    """Reject a file's (i, j, k, ...) shape unless it is one 3D volume of at most `MAX_VOXELS`.

    A mask may have channels after its spatial axes, and may be cropped to a single slice.
    """
    shape = tuple(map(int, shape))
    if not 1 <= (volume_count := prod(shape[3:])) <= (MAX_CHANNELS if is_mask else 1):
        alternative = f", or up to {MAX_CHANNELS} channels along the last axis" * is_mask
        raise InputError(f"contains {volume_count} volumes, but one 3D volume is needed{alternative}")
    if len(shape) < 3 or min(shape[:3]) < (1 if is_mask else 2):
        raise InputError(f"has shape {shape}, but a 3D volume is needed")
    if prod(shape) > MAX_VOXELS:
        raise InputError(f"has shape {shape}, which is over the limit of {MAX_VOXELS:,} voxels")


def check_dtype(dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        raise InputError("has RGB or complex values, but real-valued intensities are needed")


def build_validated_grid(shape: Sequence[int], affine: np.ndarray | None, is_mask: bool = False) -> Grid:
    """The grid for a file's RAS `affine` and its `shape`, which must have passed `check_shape`."""
    if affine is None or not np.isfinite(affine).all():
        raise InputError("the header's voxel sizes or directions are not valid")
    grid = build_header_grid(tuple(map(int, shape)), affine)
    if (extent := (grid.spacing * grid.shape).max()) > MAX_EXTENT_MM:
        raise InputError(f"spans {extent:.0f} mm, which is over the limit of {MAX_EXTENT_MM} mm")
    if 1000 * grid.voxel_ml <= max(_MIN_ORTHOGONALITY * grid.spacing.prod(), 1e-9):
        raise InputError("the header's voxel sizes or directions are not valid")
    if extent < MIN_EXTENT_MM and not is_mask:
        raise InputError(f"spans {extent:.2g} mm, which is under the limit of {MIN_EXTENT_MM} mm; check its units")
    if (offset := np.abs(affine[:3, 3]).max()) > MAX_OFFSET_MM:
        raise InputError(f"lies {offset:.3g} mm from the origin, which is over the limit of {MAX_OFFSET_MM:,} mm")
    return grid


def is_orthogonal(affine: np.ndarray) -> bool:
    """Whether the axes are at right angles, to ITK's tolerance."""
    gram = affine[:3, :3].T @ affine[:3, :3]
    lengths = np.sqrt(gram.diagonal())
    return bool((np.abs(np.triu(gram, 1)) <= 1e-4 * np.outer(lengths, lengths)).all())
