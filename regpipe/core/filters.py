"""Separable filters as one matrix per axis, for `apply_separable`: Gaussian smoothing, resizing and the DCT."""

import numpy as np
from numpy.typing import ArrayLike

from regpipe.core.grid import Grid, Shape
from regpipe.core.kernels import cpu
from regpipe.core.volume import Volume


def build_gaussian_matrix(size: int, centers: np.ndarray, sigma: float) -> np.ndarray:
    """(len(centers), size) normalized Gaussian weights. `centers` and `sigma` are in voxels."""
    squared_distances = (np.arange(size) - centers[:, None]) ** 2
    exponents = (squared_distances.min(axis=1, keepdims=True) - squared_distances) / (2 * max(sigma, 1e-3) ** 2)
    weights = np.exp(exponents, out=np.zeros_like(exponents), where=exponents > -10)  # underflow is slow
    weights[weights < 1e-4] = 0  # denormal numbers are slow
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def build_interpolation_matrix(size: int, positions: np.ndarray) -> np.ndarray:
    """(len(positions), size) linear interpolation weights, with nearest-neighbor extrapolation."""
    return np.maximum(1 - abs(np.arange(size) - positions.clip(0, size - 1)[:, None]), 0).astype(np.float32)


def build_dct_basis(size: int) -> np.ndarray:
    """The orthonormal DCT-II, whose rows are the Laplacian's eigenvectors. On control grids, faster than an FFT."""
    basis = np.cos(np.pi / size * np.outer(np.arange(size), np.arange(size) + 0.5))
    return (basis / np.linalg.norm(basis, axis=1, keepdims=True)).astype(np.float32)


def compute_laplacian_eigenvalues(shape: Shape) -> np.ndarray:
    """The eigenvalue of the negative Laplacian, in 1/voxel^2, for each DCT coefficient."""
    a, b, c = np.ix_(*(2 - 2 * np.cos(np.pi * np.arange(size) / size) for size in shape))
    return a + b + c


def compute_axis_positions(source: Grid, target: Grid) -> list[np.ndarray]:
    """Per axis, the voxels of `target` as continuous indices into `source`, which has the same axes."""
    matrix = source.inverse @ target.affine
    return [matrix[axis, axis] * np.arange(size) + matrix[axis, 3] for axis, size in enumerate(target.shape)]


def build_gaussian_matrices(source: Grid, target: Grid, sigma_mm: ArrayLike) -> list[np.ndarray]:
    """Smooth `source` and sample it at the voxels of `target`."""
    axes = zip(source.shape, compute_axis_positions(source, target), sigma_mm / source.spacing, strict=True)
    return [build_gaussian_matrix(*axis) for axis in axes]


def build_interpolation_matrices(source: Grid, target: Grid) -> list[np.ndarray]:
    return [
        build_interpolation_matrix(*axis)
        for axis in zip(source.shape, compute_axis_positions(source, target), strict=True)
    ]


def build_resizing_matrices(source: Grid, target: Grid) -> list[np.ndarray]:
    """Between isotropic grids: Gaussian smoothing to downsample, and linear interpolation otherwise."""
    if target.spacing[0] > 1.01 * source.spacing[0]:
        return build_gaussian_matrices(source, target, 0.4 * target.spacing)
    return build_interpolation_matrices(source, target)


def build_box_matrices(shape: Shape, width: int) -> list[np.ndarray]:
    """A box filter of an odd `width` in voxels, with zero padding."""
    return [(abs(np.arange(n) - np.arange(n)[:, None]) <= width // 2) / np.float32(width) for n in shape]


def smooth_volume(volume: Volume, sigma_mm: ArrayLike, target_grid: Grid | None = None) -> Volume:
    """Gaussian smoothing to float32, optionally onto a coarser grid with the same axes."""
    target_grid = target_grid or volume.grid
    matrices = build_gaussian_matrices(volume.grid, target_grid, sigma_mm)
    return Volume(cpu.apply_separable(volume.data, matrices), target_grid)


def upsample_volume(coarse: Volume, target_grid: Grid) -> Volume:
    """Interpolate onto a finer grid with the same axes. Unlike `resample_volume`, this repeats boundary values."""
    return Volume(cpu.apply_separable(coarse.data, build_interpolation_matrices(coarse.grid, target_grid)), target_grid)
