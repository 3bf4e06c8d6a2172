"""Trilinear interpolation.

Positions are continuous array indices, with the coordinate axis first. As in ITK, a volume extends half a voxel
beyond its outermost voxel centers.
"""

import numpy as np
from numba import float32, uint64

from regpipe.core.grid import Shape
from regpipe.core.kernels.cpu.jit import as_float32, compile_inline, compile_kernel, run_in_slabs
from regpipe.core.threads import parallel_map


def sample_points(volumes: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Values of (channels, a, b, c) volumes at (3, ...) positions, with nearest-neighbor extrapolation."""
    flat = as_float32(positions).reshape(3, -1)
    out = np.empty((len(volumes), flat.shape[1]), np.float32)
    run_in_slabs(_sample_slab, flat.shape[1], out.size, as_float32(volumes), flat, out)
    return out.reshape(len(volumes), *positions.shape[1:])


def square_displacements(displacements: np.ndarray, count: int) -> np.ndarray:
    """Compose each of (n, 3, a, b, c) voxel displacement fields with itself, `count` times in succession."""
    identity, out = np.indices(displacements.shape[2:], np.float32), np.empty(displacements.shape, np.float32)

    def square_field(index: int) -> None:
        field = displacements[index]
        for _ in range(count):
            field = field + sample_points(field, identity + field)
        out[index] = field

    parallel_map(square_field, range(len(out)))
    return out


def warp_array(
    volume: np.ndarray, positions: np.ndarray, to_control: np.ndarray, shape: Shape, fill: float = 0
) -> np.ndarray:
    """Resample a volume at positions that are interpolated from a grid of control points.

    Args:
        volume: (a, b, c), float32 or bool. Integers are labels, and use the nearest neighbor.
        positions: (3, p, q, r), each control point's position in `volume`.
        to_control: 4x4 scaling and translation from output indices to control point indices.
        shape: Of the output.
        fill: The value outside `volume`.
    """
    out = np.empty(shape, np.float32)
    source = np.ascontiguousarray(volume).view(np.uint8) if volume.dtype == bool else as_float32(volume)
    scale, shift = to_control.diagonal()[:3].astype(np.float32), to_control[:3, 3].astype(np.float32)
    use_nearest = volume.dtype.kind == "i"
    run_in_slabs(
        _warp_slab, shape[0], out.size, source, as_float32(positions), scale, shift, np.float32(fill), use_nearest, out
    )
    return out


@compile_inline
def locate_cell(position: float, size: int) -> tuple[int, float]:
    """The lower voxel index and the interpolation fraction of a position, clamped to the axis."""
    position = min(max(position, float32(0)), float32(size - 1))
    lower = min(np.int32(position), np.int32(size - 2))
    return uint64(lower), position - float32(lower)


@compile_inline
def lerp(a: float, b: float, fraction: float) -> float:
    return float32(a) + fraction * (float32(b) - float32(a))


@compile_inline
def _trilerp(flat: np.ndarray, index: int, sx: int, sy: int, fx: float, fy: float, fz: float) -> float:
    """Interpolate in the cell at `index` of a flattened volume with strides (sx, sy, 1)."""
    one, far = uint64(1), index + sx
    near_face = lerp(lerp(flat[index], flat[index + one], fz), lerp(flat[index + sy], flat[index + sy + one], fz), fy)
    far_face = lerp(lerp(flat[far], flat[far + one], fz), lerp(flat[far + sy], flat[far + sy + one], fz), fy)
    return lerp(near_face, far_face, fx)


@compile_kernel
def _sample_slab(start: int, stop: int, volumes: np.ndarray, positions: np.ndarray, out: np.ndarray) -> None:
    channels, a, b, c = volumes.shape
    flat, plane_stride, row_stride = volumes.reshape(-1), uint64(b * c), uint64(c)
    for point in range(uint64(start), uint64(stop)):
        i, fx = locate_cell(positions[0, point], a)
        j, fy = locate_cell(positions[1, point], b)
        k, fz = locate_cell(positions[2, point], c)
        offset = i * plane_stride + j * row_stride + k
        for channel in range(uint64(channels)):
            out[channel, point] = _trilerp(
                flat, offset + channel * uint64(a) * plane_stride, plane_stride, row_stride, fx, fy, fz
            )


@compile_kernel
def _warp_slab(
    start: int,
    stop: int,
    volume: np.ndarray,
    positions: np.ndarray,
    scale: np.ndarray,
    shift: np.ndarray,
    fill: float,
    use_nearest: bool,
    out: np.ndarray,
) -> None:
    a, b, c = volume.shape
    _, p, q, r = positions.shape
    width = out.shape[2]
    flat, plane_stride, row_stride = volume.reshape(-1), uint64(b * c), uint64(c)
    lines = np.empty((3, q, width), np.float32)  # positions along each row of control points in the current plane
    offsets = np.empty(width, np.int32)
    fractions = np.empty((3, width), np.float32)
    line, cells, cell_fractions = np.empty(r, np.float32), np.empty(width, np.uint32), np.empty(width, np.float32)
    for z in range(width):
        cells[z], cell_fractions[z] = locate_cell(float32(z) * scale[2] + shift[2], r)
    for x in range(start, stop):
        i, fx = locate_cell(float32(x) * scale[0] + shift[0], p)
        for axis in range(3):
            for j in range(q):
                for k in range(r):
                    line[k] = lerp(positions[axis, i, j, k], positions[axis, i + uint64(1), j, k], fx)
                for z in range(width):
                    lines[axis, j, z] = lerp(line[cells[z]], line[cells[z] + uint64(1)], cell_fractions[z])
        for y in range(out.shape[1]):
            lower_row, fy = locate_cell(float32(y) * scale[1] + shift[1], q)
            upper_row = lower_row + uint64(1)
            for z in range(width):  # separate from the gathers, so that it vectorizes
                u = lerp(lines[0, lower_row, z], lines[0, upper_row, z], fy)
                v = lerp(lines[1, lower_row, z], lines[1, upper_row, z], fy)
                w = lerp(lines[2, lower_row, z], lines[2, upper_row, z], fy)
                cell_u, fractions[0, z] = locate_cell(u, a)
                cell_v, fractions[1, z] = locate_cell(v, b)
                cell_w, fractions[2, z] = locate_cell(w, c)
                inside = _is_inside(u, a) & _is_inside(v, b) & _is_inside(w, c)
                offsets[z] = np.int32(cell_u * plane_stride + cell_v * row_stride + cell_w) if inside else np.int32(-1)
            if use_nearest:
                for axis in range(3):
                    for z in range(width):
                        fractions[axis, z] = fractions[axis, z] >= 0.5
            for z in range(width):
                if offsets[z] < 0:
                    out[x, y, z] = fill
                else:
                    fu, fv, fw = fractions[0, z], fractions[1, z], fractions[2, z]
                    out[x, y, z] = _trilerp(flat, uint64(offsets[z]), plane_stride, row_stride, fu, fv, fw)


@compile_inline
def _is_inside(position: float, size: int) -> bool:
    return (position >= float32(-0.5)) & (position < float32(size) - float32(0.5))
