"""Binary hole filling. scipy's iterates a dilation, and importing it takes longer than this flood fill."""

import numpy as np

from regpipe.core.kernels.cpu.jit import compile_kernel


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Fill the holes of an n-dimensional mask, with face connectivity."""
    # The inner padding connects the background; the outer padding replaces bounds checks.
    unvisited = np.ascontiguousarray(np.pad(np.pad(~mask, 1, constant_values=True), 1))
    *row_strides, _ = strides = np.array(unvisited.strides)
    row_offsets = np.outer([1, -1], row_strides).ravel()
    _flood_fill(unvisited.reshape(-1), strides.sum(), row_offsets, np.empty(unvisited.size, np.int32))
    return unvisited[(slice(2, -2),) * mask.ndim] | mask


@compile_kernel
def _flood_fill(unvisited: np.ndarray, seed: int, row_offsets: np.ndarray, stack: np.ndarray) -> None:
    """Clear the connected component of `seed` by scanline fill. `row_offsets` lead to the adjacent rows."""
    stack[0], unvisited[seed], stack_size = seed, False, 1
    while stack_size:
        stack_size -= 1
        first = last = stack[stack_size]
        while unvisited[first - 1]:
            first -= 1
        while unvisited[last + 1]:
            last += 1
        for voxel in range(first, last + 1):
            unvisited[voxel] = False
        for row_offset in row_offsets:
            in_run = False
            for voxel in range(first + row_offset, last + row_offset + 1):
                is_unvisited = unvisited[voxel]
                if is_unvisited and not in_run:
                    stack[stack_size], unvisited[voxel] = voxel, False
                    stack_size += 1
                in_run = is_unvisited
