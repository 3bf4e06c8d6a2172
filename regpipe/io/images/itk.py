"""ITK's conventions: LPS coordinates and displacement-field files."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from regpipe.core.grid import Grid, build_header_grid
from regpipe.io.images.nifti import read_voxels, to_nifti, write_nifti

RAS_TO_LPS = np.array([-1, -1, 1], np.float32)
"""Multiplies RAS coordinates into LPS, and back."""
_PRECISION_MM = 2**-12  # finer digits are noise, and would not compress
_COMPACT_PRECISION_MM, _COMPACT_COMPRESSION_LEVEL = 2**-6, 3


def write_field(path: Path, vectors: np.ndarray, grid: Grid, *, compact: bool = False) -> None:
    """Write (3, *grid.shape) displacements in RAS mm as the .nii.gz file that `antsApplyTransforms -t` takes.

    `compact` halves the file's size, by rounding to within 0.008 mm.
    """
    precision = _COMPACT_PRECISION_MM if compact else _PRECISION_MM
    scale = RAS_TO_LPS[:, None, None, None] / precision
    lps = np.rint(vectors.astype(np.float32, copy=False) * scale) * precision
    image = to_nifti(lps[:, None], grid)
    image.header.set_intent("vector")  # ITK versions disagree about "displacement vector"
    write_nifti(path, image, _COMPACT_COMPRESSION_LEVEL if compact else 1)


def read_field(path: Path) -> tuple[np.ndarray, Grid]:
    """Read a field from `write_field`, ANTs or greedy: (3, *grid.shape) displacements in RAS mm, and their grid."""
    image: Any = nib.load(path, mmap=False)
    grid = build_header_grid(image.shape, image.affine)
    lps = read_voxels(image, path) if path.suffix == ".gz" else image.dataobj
    return np.asarray(lps, np.float32).T.reshape(3, *grid.shape) * RAS_TO_LPS[:, None, None, None], grid
