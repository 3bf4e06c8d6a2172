"""Trilinear interpolation."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from regpipe.core.grid import Shape
from regpipe.core.kernels.cuda.jit import get_thread_indices, kernel, launch_kernel, to_kernel_input, unravel_index


def sample_points(volumes: Tensor, positions: Tensor) -> Tensor:
    volumes, positions = to_kernel_input(volumes), to_kernel_input(positions)
    channel_count, *shape = volumes.shape
    out, point_count = volumes.new_empty((channel_count, *positions.shape[1:])), positions.numel() // 3
    launch_kernel(_sample, point_count, channel_count, volumes, positions, out, *shape, point_count)
    return out


def square_displacements(displacements: Tensor, count: int) -> Tensor:
    displacements = to_kernel_input(displacements)
    field_count, _, a, b, c = displacements.shape
    for _ in range(count):
        source, displacements = displacements, displacements.new_empty(displacements.shape)
        launch_kernel(_square_displacements, a * b * c, field_count, source, displacements, a, b, c)
    return displacements


def warp_array(volume: Tensor, positions: Tensor, to_control: np.ndarray, shape: Shape, fill: float = 0) -> Tensor:
    volume, positions = to_kernel_input(volume), to_kernel_input(positions)
    out = volume.new_empty(shape)
    sizes = (*volume.shape, *positions.shape[1:], *out.shape)
    scales_and_shifts = map(float, (*to_control.diagonal()[:3], *to_control[:3, 3]))
    launch_kernel(_warp, out.numel(), 1, volume, positions, out, *sizes, *scales_and_shifts, float(fill))
    return out


@triton.jit
def _locate_cell(position: tl.tensor, size: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The voxels below and above a position that is clamped to the axis, and the fraction between them."""
    position = tl.minimum(tl.where(position > 0, position, 0.0), size - 1.0)  # NaN maps to 0, a valid index
    below = tl.minimum(position.to(tl.int32), tl.maximum(size - 2, 0))
    return below, tl.minimum(below + 1, size - 1), position - below


@triton.jit
def _mix(first: tl.tensor, second: tl.tensor, fraction: tl.tensor) -> tl.tensor:
    return first + fraction * (second - first)


@triton.jit
def _interpolate(volume: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor, a: int, b: int, c: int) -> tl.tensor:
    """Trilinear values of an (a, b, c) volume. Positions are clamped, so the loads need no mask."""
    x0, x1, fx = _locate_cell(x, a)
    y0, y1, fy = _locate_cell(y, b)
    z0, z1, fz = _locate_cell(z, c)
    row00, row01 = volume + (x0 * b + y0) * c, volume + (x0 * b + y1) * c
    row10, row11 = volume + (x1 * b + y0) * c, volume + (x1 * b + y1) * c
    value00 = _mix(tl.load(row00 + z0), tl.load(row00 + z1), fz)
    value01 = _mix(tl.load(row01 + z0), tl.load(row01 + z1), fz)
    value10 = _mix(tl.load(row10 + z0), tl.load(row10 + z1), fz)
    value11 = _mix(tl.load(row11 + z0), tl.load(row11 + z1), fz)
    return _mix(_mix(value00, value01, fy), _mix(value10, value11, fy), fx)


@kernel
def _sample(volumes: tl.tensor, positions: tl.tensor, out: tl.tensor, a: int, b: int, c: int, point_count: int) -> None:
    point, channel = get_thread_indices(), tl.program_id(1).to(tl.int64)
    mask = point < point_count
    x = tl.load(positions + point, mask, 0.0)
    y = tl.load(positions + point_count + point, mask, 0.0)
    z = tl.load(positions + 2 * point_count + point, mask, 0.0)
    tl.store(out + channel * point_count + point, _interpolate(volumes + channel * a * b * c, x, y, z, a, b, c), mask)


@kernel
def _square_displacements(displacements: tl.tensor, out: tl.tensor, a: int, b: int, c: int) -> None:
    node, node_count = get_thread_indices(), a * b * c
    mask, start = node < node_count, tl.program_id(1).to(tl.int64) * 3 * node_count
    field = displacements + start
    i, j, k = unravel_index(node, b, c)
    x = i + tl.load(field + node, mask, 0.0)
    y = j + tl.load(field + node_count + node, mask, 0.0)
    z = k + tl.load(field + 2 * node_count + node, mask, 0.0)
    for axis in tl.static_range(3):
        component = field + axis * node_count
        value = tl.load(component + node, mask, 0.0) + _interpolate(component, x, y, z, a, b, c)
        tl.store(out + start + axis * node_count + node, value, mask)


@kernel
def _warp(
    volume: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    a: int,
    b: int,
    c: int,
    p: int,
    q: int,
    r: int,
    out_a: int,
    out_b: int,
    out_c: int,
    scale_x: float,
    scale_y: float,
    scale_z: float,
    shift_x: float,
    shift_y: float,
    shift_z: float,
    fill: float,
) -> None:
    """`volume` is (a, b, c), `positions` is (3, p, q, r) and `out` is (out_a, out_b, out_c)."""
    voxel = get_thread_indices()
    i, j, k = unravel_index(voxel, out_b, out_c)
    x, y, z = i * scale_x + shift_x, j * scale_y + shift_y, k * scale_z + shift_z
    u = _interpolate(positions, x, y, z, p, q, r)
    v = _interpolate(positions + p * q * r, x, y, z, p, q, r)
    w = _interpolate(positions + 2 * p * q * r, x, y, z, p, q, r)
    inside = (u >= -0.5) & (u < a - 0.5) & (v >= -0.5) & (v < b - 0.5) & (w >= -0.5) & (w < c - 0.5)
    tl.store(out + voxel, tl.where(inside, _interpolate(volume, u, v, w, a, b, c), fill), voxel < out_a * out_b * out_c)
