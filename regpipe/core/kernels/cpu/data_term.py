"""The gradient and Hessian of the groupwise data term, accumulated on control points."""

import numpy as np
from numba import float32

from regpipe.core.grid import Shape
from regpipe.core.kernels.cpu.jit import as_float32, compile_kernel, run_in_slabs

_SHARED_TERM_COUNT = 8


def accumulate_data_terms(warped: np.ndarray, outlier_variance: float, stride: int, control_shape: Shape) -> np.ndarray:
    """The terms of a Gauss-Newton step, summed around each control point with trilinear weights.

    A scan's voxel is valid if it and its six neighbors are not NaN, in that scan and in another. With g the gradient
    of the valid scans' mean, w a scan's Cauchy weight and r its residual from the weighted mean, the sums are:

        3 per scan:  w r g
        1 per scan:  w |g|^2
        6:           w g g^T over all scans, as xx, yy, zz, xy, xz, yz
        2:           w r^2 over all scans, and its degrees of freedom

    Args:
        warped: (scans, a, b, c).
        outlier_variance: The squared difference from the unweighted mean at which w is 1/2.
        stride: The control point spacing in voxels. The first control point lies on the first voxel.
        control_shape: Must cover the last voxel.

    Returns:
        (4 * scans + 8, *control_shape), with g in 1/voxel.
    """
    # Each layer of cells adds to two planes of control points; one buffer for each avoids a data race.
    buffers = np.zeros((2, 4 * len(warped) + _SHARED_TERM_COUNT, *control_shape), np.float32)
    arguments = as_float32(warped), np.float32(outlier_variance), stride, buffers
    run_in_slabs(_accumulate_slab, control_shape[0] - 1, warped.size, *arguments)
    buffers[0] += buffers[1]
    return buffers[0]


@compile_kernel
def _accumulate_slab(
    start: int, stop: int, warped: np.ndarray, outlier_variance: float, stride: int, buffers: np.ndarray
) -> None:
    scan_count, a, b, c = warped.shape
    _, term_count, _, q, r = buffers.shape
    terms = np.zeros((term_count, c), np.float32)
    scratch = np.zeros((2 * scan_count + 7, c), np.float32)
    edges = np.zeros((4, term_count, c), np.float32)  # the four lines of control points around a row of cells
    flat_terms, flat_edges = terms.reshape(-1), edges.reshape(4, -1)
    for i in range(start, stop):
        for j in range(q - 1):
            has_terms = False
            for x in range(max(i * stride, 1), min((i + 1) * stride, a - 1)):
                for y in range(max(j * stride, 1), min((j + 1) * stride, b - 1)):
                    if not _compute_row_terms(warped, x, y, outlier_variance, scratch, terms):
                        continue
                    has_terms = True
                    fx, fy = x / stride - i, y / stride - j
                    for edge in range(4):
                        weight = float32((fx if edge // 2 else 1 - fx) * (fy if edge % 2 else 1 - fy))
                        if weight > 0:
                            for z in range(len(flat_terms)):
                                flat_edges[edge, z] += weight * flat_terms[z]
            for edge in range(4 if has_terms else 0):
                di, dj = edge // 2, edge % 2
                for term in range(term_count):
                    _accumulate_line(edges[edge, term], stride, r, buffers[di, term, i + di, j + dj])


@compile_kernel
def _accumulate_line(line: np.ndarray, stride: int, control_count: int, out: np.ndarray) -> None:
    """Add a line of voxels to its control points in `out`, and zero it."""
    for index in range(control_count - 1):
        total, moment = float32(0), float32(0)
        for offset in range(min(stride, len(line) - index * stride)):
            value = line[np.uint64(index * stride + offset)]
            total += value
            moment += value * float32(offset)
        out[index] += total - moment / float32(stride)
        out[index + 1] += moment / float32(stride)
    for z in range(len(line)):
        line[z] = 0


@compile_kernel
def _compute_row_terms(
    warped: np.ndarray, x: int, y: int, outlier_variance: float, scratch: np.ndarray, terms: np.ndarray
) -> bool:
    """Fill `terms` for one row of voxels; return False if none is valid. The loops are simple so as to vectorize."""
    scan_count, _, _, c = warped.shape
    zero, one, epsilon = float32(0), float32(1), float32(1e-12)
    valid_count, mean, total_weight, robust_mean = scratch[0], scratch[1], scratch[5], scratch[6]
    gx, gy, gz = scratch[2], scratch[3], scratch[4]
    values, weights, shared = scratch[7 : 7 + scan_count], scratch[7 + scan_count :], terms[4 * scan_count :]
    for row in range(7):
        for z in range(c):
            scratch[row, z] = 0

    for scan in range(scan_count):
        for z in range(c - 2):
            value = warped[scan, x, y, z + 1]
            dx = warped[scan, x + 1, y, z + 1] - warped[scan, x - 1, y, z + 1]
            dy = warped[scan, x, y + 1, z + 1] - warped[scan, x, y - 1, z + 1]
            dz = warped[scan, x, y, z + 2] - warped[scan, x, y, z]
            is_valid = not np.isnan(value + dx + dy + dz)
            weights[scan, z + 1] = one if is_valid else zero
            values[scan, z + 1] = value if is_valid else zero
            gx[z + 1] += dx if is_valid else zero
            gy[z + 1] += dy if is_valid else zero
            gz[z + 1] += dz if is_valid else zero
        for z in range(c):
            valid_count[z] += weights[scan, z]
            mean[z] += values[scan, z]
    comparable_count = 0
    for z in range(c):
        comparable_count += valid_count[z] > one
    if not comparable_count:
        return False

    for z in range(c):
        reciprocal = one / max(valid_count[z], one)
        mean[z] *= reciprocal
        gx[z] *= reciprocal / float32(2)
        gy[z] *= reciprocal / float32(2)
        gz[z] *= reciprocal / float32(2)
    for scan in range(scan_count):
        for z in range(c):
            delta = values[scan, z] - mean[z]
            weight = weights[scan, z] / (one + delta * delta / outlier_variance) if valid_count[z] > one else zero
            weights[scan, z] = weight
            total_weight[z] += weight
            robust_mean[z] += weight * values[scan, z]
    for z in range(c):
        robust_mean[z] /= total_weight[z] + epsilon
        shared[6, z] = 0
        shared[7, z] = total_weight[z] * (one - one / max(valid_count[z], one))
    for term, (u, v) in enumerate(((gx, gx), (gy, gy), (gz, gz), (gx, gy), (gx, gz), (gy, gz))):
        for z in range(c):
            shared[term, z] = total_weight[z] * u[z] * v[z]
    for scan in range(scan_count):
        for z in range(c):
            residual = values[scan, z] - robust_mean[z]
            values[scan, z] = weights[scan, z] * residual
            shared[6, z] += values[scan, z] * residual
        for axis in range(3):
            for z in range(c):
                terms[3 * scan + axis, z] = values[scan, z] * scratch[2 + axis, z]
        for z in range(c):
            terms[3 * scan_count + scan, z] = weights[scan, z] * (gx[z] * gx[z] + gy[z] * gy[z] + gz[z] * gz[z])
    return True
