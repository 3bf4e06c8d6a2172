"""Linear filters."""

from collections.abc import Iterator, Sequence

import numpy as np
from numba import float32

from regpipe.core.kernels.cpu.jit import as_float32, compile_kernel, run_in_slabs
from regpipe.core.threads import parallel_map

_BAND_ROWS = 16
_MAX_DENSE_SIZE = 64


def apply_separable(volumes: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Multiply (..., a, b, c) volumes by an (a', a), a (b', b) and a (c', c) matrix along their three axes."""
    stack = volumes.reshape(-1, *volumes.shape[-3:])
    out = np.empty((len(stack), *map(len, matrices)), np.float32)
    first, second, third = matrices
    first_bands, second_bands = list(_split_into_bands(first)), list(_split_into_bands(second))
    third_bands = [
        (band, columns, third[band, columns].T.copy()) for band, columns in _split_into_bands(third, 2 * _BAND_ROWS)
    ]

    def multiply_band(task: tuple[int, tuple[slice, slice]]) -> None:
        index, (rows, columns) = task
        slab = as_float32(stack[index, columns])
        slab = (first[rows, columns] @ slab.reshape(len(slab), -1)).reshape(-1, *slab.shape[1:])
        intermediate = np.empty((len(slab), len(second), slab.shape[2]), np.float32)
        for band, band_columns in second_bands:
            np.matmul(second[band, band_columns], slab[:, band_columns], out=intermediate[:, band])
        lines, out_lines = intermediate.reshape(-1, slab.shape[2]), out[index, rows].reshape(-1, len(third))
        for band, band_columns, block in third_bands:
            np.matmul(lines[:, band_columns], block, out=out_lines[:, band])

    parallel_map(multiply_band, [(index, band) for index in range(len(stack)) for band in first_bands])
    return out.reshape(*volumes.shape[:-3], *out.shape[1:])


def _split_into_bands(matrix: np.ndarray, row_count: int = _BAND_ROWS) -> Iterator[tuple[slice, slice]]:
    """Blocks of rows, each with its range of non-zero columns, so that the zeros of a banded matrix are skipped."""
    if max(matrix.shape) <= _MAX_DENSE_SIZE:
        yield slice(None), slice(None)
        return
    for start in range(0, len(matrix), row_count):
        rows = slice(start, start + row_count)
        nonzero_columns = matrix[rows].nonzero()[1]
        yield rows, slice(nonzero_columns.min(), nonzero_columns.max() + 1) if len(nonzero_columns) else slice(1)


def apply_stencil(
    volumes: np.ndarray, identity_weight: float, laplacian_weight: float, scale: np.ndarray
) -> np.ndarray:
    """`scale * (identity_weight * volumes + laplacian_weight * Laplacian)`, with Neumann boundaries.

    `volumes` are (..., a, b, c) and `scale` is (a, b, c). The Laplacian is in 1/voxel^2.
    """
    stack = as_float32(volumes).reshape(-1, *scale.shape)
    out = np.empty_like(stack)
    weights = np.float32(identity_weight), np.float32(laplacian_weight)
    run_in_slabs(_apply_stencil_slab, len(stack), out.size, stack, *weights, as_float32(scale), out)
    return out.reshape(volumes.shape)


@compile_kernel
def _apply_stencil_slab(
    start: int, stop: int, stack: np.ndarray, identity: float, laplacian: float, scale: np.ndarray, out: np.ndarray
) -> None:
    a, b, c = scale.shape
    center_weight = identity - float32(6) * laplacian
    padded = np.empty(c + 2, np.float32)
    for n in range(start, stop):
        for x in range(a):
            x0, x1 = max(x - 1, 0), min(x + 1, a - 1)
            for y in range(b):
                y0, y1 = max(y - 1, 0), min(y + 1, b - 1)
                for z in range(c):
                    padded[z + 1] = stack[n, x, y, z]
                padded[0], padded[c + 1] = padded[1], padded[c]
                for z in range(c):
                    neighbors = stack[n, x0, y, z] + stack[n, x1, y, z] + stack[n, x, y0, z] + stack[n, x, y1, z]
                    neighbors += padded[z] + padded[z + 2]
                    out[n, x, y, z] = scale[x, y, z] * (center_weight * padded[z + 1] + laplacian * neighbors)
