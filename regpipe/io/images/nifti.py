"""Reading and writing .nii.gz files with ISA-L, which is several times faster than nibabel's zlib."""

from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.volumeutils import apply_read_scaling

from regpipe.core.grid import REVERSED_AXES, Grid
from regpipe.core.volume import Volume
from regpipe.io.images.header import is_orthogonal
from regpipe.io.outputs import write_atomically

_XFORM_SCANNER = 1
_CHUNK_BYTES = 2**18


def read_voxels(image: nib.Nifti1Image, path: Path) -> np.ndarray:
    """The voxels of an image that was loaded from a .nii.gz file. Scaled integers of 16 bits become float32."""
    proxy: Any = image.dataobj
    voxels = np.empty(prod(proxy.shape), proxy.dtype)
    with igzip.open(path) as stream:
        stream.seek(proxy.offset)
        for start in range(0, voxels.nbytes, _CHUNK_BYTES):  # a single read would copy the image
            chunk = voxels.view(np.uint8)[start : start + _CHUNK_BYTES]
            if stream.readinto(chunk) < len(chunk):
                raise EOFError("it ends before its last voxel")
        stream.read(1)  # the checksum is verified only at the end of the stream
    voxels = apply_read_scaling(voxels, np.float32(proxy.slope), np.float32(proxy.inter))
    return voxels.reshape(proxy.shape, order="F")


def to_nifti(data: np.ndarray, grid: Grid) -> nib.Nifti1Image:
    """A nibabel image of an array whose last three axes are the grid's. No voxels are copied."""
    affine = grid.affine[:, REVERSED_AXES]
    data = data.view(np.uint8) if data.dtype == bool else data
    image = nib.Nifti1Image(data.T, affine, dtype=data.dtype)
    image.set_qform(affine, _XFORM_SCANNER if is_orthogonal(affine) else 0)
    image.set_sform(affine, _XFORM_SCANNER)
    image.header.set_xyzt_units("mm")
    return image


def write_image(path: Path, volume: Volume) -> None:
    """Write a volume to a .nii.gz file, keeping its dtype."""
    write_nifti(path, to_nifti(volume.data, volume.grid))


def write_quantized(path: Path, volume: Volume, precision: float = 1e-30) -> None:
    """Write int16 with a scl_slope of at least `precision` and no intercept, so that 0 stays 0."""
    write_quantized_slabs(path, volume.grid, [volume.data], volume.data, precision)


def write_quantized_slabs(
    path: Path, grid: Grid, slabs: Iterable[np.ndarray], source: np.ndarray, precision: float = 1e-30
) -> None:
    """`write_quantized` for a volume given as `slabs` along axis 0, within the value range of `source`."""
    slope = np.float32(max(max(source.max(), -source.min()) / np.iinfo(np.int16).max, precision))
    header = to_nifti(np.broadcast_to(np.int16(0), grid.shape), grid).header
    header.set_slope_inter(slope, 0)
    _write_compressed(path, header, (np.rint(plane / slope).astype(np.int16) for slab in slabs for plane in slab))


def write_nifti(path: Path, image: nib.Nifti1Image, compression_level: int = 1) -> None:
    """Write a .nii.gz file whose decompressed bytes depend only on `image`. The compressed bytes may vary."""
    header = image.header.copy()
    if header.get_slope_inter()[0] is None:
        header.set_slope_inter(1, 0)
    _write_compressed(path, header, [np.asarray(image.dataobj).T], compression_level)


def _write_compressed(path: Path, header: nib.Nifti1Header, chunks: Iterable[np.ndarray], level: int = 1) -> None:
    header.set_data_offset(352)
    compressor = isal_zlib.compressobj(level, wbits=31)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(compressor.compress(header.binaryblock + bytes(4)))
        for chunk in chunks:
            file.write(compressor.compress(np.ascontiguousarray(chunk).data))
        file.write(compressor.flush())
