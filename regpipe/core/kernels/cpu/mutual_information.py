"""Mutual information between discrete classes and an image's intensities at points."""

import numpy as np
from numba import float32, uint64

from regpipe.core.kernels.cpu.interpolation import lerp, locate_cell
from regpipe.core.kernels.cpu.jit import as_float32, compile_kernel

BIN_COUNT = 24


def compute_mutual_information(
    volume: np.ndarray, to_voxels: np.ndarray, points: np.ndarray, classes: np.ndarray
) -> tuple[float, np.ndarray]:
    """The mutual information in nats, and its (3, 4) derivative with respect to `to_voxels`.

    Args:
        volume: From 0 to 1, with nearest-neighbor extrapolation. The Parzen window is a quadratic B-spline.
        to_voxels: (3, 4) affine from the points to the volume's indices.
        points: (4, n), homogeneous.
        classes: (n,) small non-negative integers.
    """
    points, histogram = as_float32(points), np.zeros((classes.max() + 1, BIN_COUNT))
    bin_positions, gradients = np.empty(len(classes), np.float32), np.empty((3, len(classes)), np.float32)
    positions = as_float32(to_voxels) @ points
    _accumulate_histogram(as_float32(volume), positions, classes, bin_positions, gradients, histogram)
    joint = histogram / len(classes) + 1e-12
    pointwise = np.log(joint / (joint.sum(axis=0) * joint.sum(axis=1, keepdims=True)))
    _apply_chain_rule(pointwise, classes, bin_positions, gradients)
    return float((joint * pointwise).sum()), gradients @ points.T * ((BIN_COUNT - 3) / len(classes))


@compile_kernel
def _accumulate_histogram(
    volume: np.ndarray,
    positions: np.ndarray,
    classes: np.ndarray,
    bin_positions: np.ndarray,
    gradients: np.ndarray,
    histogram: np.ndarray,
) -> None:
    """Fill the joint `histogram`, and each point's continuous bin index and image gradient."""
    a, b, c = volume.shape
    flat, plane_stride, row_stride, one = volume.reshape(-1), uint64(b * c), uint64(c), uint64(1)
    for n in range(len(classes)):
        x, y, z = positions[0, n], positions[1, n], positions[2, n]
        (i, fx), (j, fy), (k, fz) = locate_cell(x, a), locate_cell(y, b), locate_cell(z, c)
        voxel = i * plane_stride + j * row_stride + k
        far_offset = voxel + plane_stride
        p, q, r, s = flat[voxel], flat[voxel + row_stride], flat[far_offset], flat[far_offset + row_stride]
        dp, dq = flat[voxel + one] - p, flat[voxel + row_stride + one] - q
        dr, ds = flat[far_offset + one] - r, flat[far_offset + row_stride + one] - s
        p, q, r, s = p + fz * dp, q + fz * dq, r + fz * dr, s + fz * ds
        near_face, far_face = lerp(p, q, fy), lerp(r, s, fy)
        gradients[0, n] = (far_face - near_face) * (0 <= x < a - 1)
        gradients[1, n] = lerp(q - p, s - r, fx) * (0 <= y < b - 1)
        gradients[2, n] = lerp(lerp(dp, dq, fy), lerp(dr, ds, fy), fx) * (0 <= z < c - 1)
        intensity = min(float32(1), max(float32(0), lerp(near_face, far_face, fx)))
        bin_positions[n] = bin_position = intensity * float32(BIN_COUNT - 3)
        first_bin = int(bin_position + float32(0.5))
        offset = bin_position - first_bin
        histogram[classes[n], first_bin] += (0.5 - offset) ** 2 / 2
        histogram[classes[n], first_bin + 1] += 0.75 - offset**2
        histogram[classes[n], first_bin + 2] += (0.5 + offset) ** 2 / 2


@compile_kernel
def _apply_chain_rule(
    pointwise: np.ndarray, classes: np.ndarray, bin_positions: np.ndarray, gradients: np.ndarray
) -> None:
    """Multiply each point's gradient by the derivative of the mutual information with respect to its bin position."""
    for n in range(len(classes)):
        row, first = classes[n], int(bin_positions[n] + float32(0.5))
        offset = bin_positions[n] - first
        below, middle, above = pointwise[row, first], pointwise[row, first + 1], pointwise[row, first + 2]
        derivative = (offset - 0.5) * below - 2 * offset * middle + (offset + 0.5) * above
        for axis in range(3):
            gradients[axis, n] *= derivative
