"""The data term: one kernel computes its terms per voxel, and matrix products sum them around the nodes.

Atomic additions would need less memory, but their order, and so the result, would vary between runs.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from regpipe.core.grid import Shape
from regpipe.core.kernels import pytorch
from regpipe.core.kernels.cuda.jit import get_thread_indices, kernel, launch_kernel, to_kernel_input, unravel_index

_SHARED_TERM_COUNT = 8
_get_gather_matrices = lru_cache(maxsize=1)(pytorch.create_gather_matrices)  # constant within a pyramid level


def accumulate_data_terms(
    warped: Tensor, outlier_variance: float | Tensor, stride: int, control_shape: Shape
) -> Tensor:
    warped = to_kernel_input(warped)
    scan_count, a, b, c = warped.shape
    terms = warped.new_empty((4 * scan_count + _SHARED_TERM_COUNT, a, b, c))
    variance = torch.as_tensor(outlier_variance, dtype=torch.float32, device=warped.device)
    launch_kernel(_compute_terms, a * b * c, 1, warped, variance, terms, a, b, c, scan_count)
    return pytorch.apply_separable(terms, _get_gather_matrices((a, b, c), stride, control_shape, warped.device))


@triton.jit
def _load_voxel(pointer: tl.tensor, interior: tl.tensor, b: int, c: int) -> tuple[tl.tensor, ...]:
    """Whether a voxel and its six neighbours are valid, its value, and its central differences; 0 where invalid."""
    value = tl.load(pointer, interior, 0.0)
    dx = tl.load(pointer + b * c, interior, 0.0) - tl.load(pointer - b * c, interior, 0.0)
    dy = tl.load(pointer + c, interior, 0.0) - tl.load(pointer - c, interior, 0.0)
    dz = tl.load(pointer + 1, interior, 0.0) - tl.load(pointer - 1, interior, 0.0)
    total = value + dx + dy + dz
    valid = interior & (total == total)  # False for NaN
    return (
        valid,
        tl.where(valid, value, 0.0),
        tl.where(valid, dx, 0.0),
        tl.where(valid, dy, 0.0),
        tl.where(valid, dz, 0.0),
    )


@triton.jit
def _compute_cauchy_weight(valid: tl.tensor, difference: tl.tensor, outlier_variance: tl.tensor) -> tl.tensor:
    return tl.where(valid, 1 / (1 + difference * difference / outlier_variance), 0.0)


@kernel
def _compute_terms(
    warped: tl.tensor, variance: tl.tensor, terms: tl.tensor, a: int, b: int, c: int, scan_count: tl.constexpr
) -> None:
    """Three passes over the scans, which reload from the cache, so that register use is independent of their count."""
    voxel, stride = get_thread_indices(), tl.cast(a * b * c, tl.int64)
    x, y, z = unravel_index(voxel, b, c)
    mask, interior = voxel < stride, (x > 0) & (x < a - 1) & (y > 0) & (y < b - 1) & (z > 0) & (z < c - 1)
    source, out, outlier_variance = warped + voxel, terms + voxel, tl.load(variance)
    zero = tl.full(voxel.shape, 0, tl.float32)

    count, mean, gx, gy, gz = zero, zero, zero, zero, zero
    for scan in range(scan_count):
        valid, value, dx, dy, dz = _load_voxel(source + scan * stride, interior, b, c)
        count, mean, gx, gy, gz = count + valid.to(tl.float32), mean + value, gx + dx, gy + dy, gz + dz
    comparable, reciprocal = count > 1, 1 / tl.maximum(count, 1.0)
    mean, gx, gy, gz = mean * reciprocal, gx * reciprocal / 2, gy * reciprocal / 2, gz * reciprocal / 2

    total, robust_mean = zero, zero
    for scan in range(scan_count):
        valid, value, dx, dy, dz = _load_voxel(source + scan * stride, comparable, b, c)
        weight = _compute_cauchy_weight(valid, value - mean, outlier_variance)
        total, robust_mean = total + weight, robust_mean + weight * value
    robust_mean /= total + 1e-12

    squared_residuals = zero
    for scan in range(scan_count):
        valid, value, dx, dy, dz = _load_voxel(source + scan * stride, comparable, b, c)
        weight, residual = _compute_cauchy_weight(valid, value - mean, outlier_variance), value - robust_mean
        squared_residuals += weight * residual * residual
        tl.store(out + 3 * scan * stride, weight * residual * gx, mask)
        tl.store(out + (3 * scan + 1) * stride, weight * residual * gy, mask)
        tl.store(out + (3 * scan + 2) * stride, weight * residual * gz, mask)
        tl.store(out + (3 * scan_count + scan) * stride, weight * (gx * gx + gy * gy + gz * gz), mask)

    shared = out + 4 * scan_count * stride
    tl.store(shared, total * gx * gx, mask)
    tl.store(shared + stride, total * gy * gy, mask)
    tl.store(shared + 2 * stride, total * gz * gz, mask)
    tl.store(shared + 3 * stride, total * gx * gy, mask)
    tl.store(shared + 4 * stride, total * gx * gz, mask)
    tl.store(shared + 5 * stride, total * gy * gz, mask)
    tl.store(shared + 6 * stride, squared_residuals, mask)
    tl.store(shared + 7 * stride, total * (1 - reciprocal), mask)
