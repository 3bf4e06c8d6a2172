"""Linear filters."""

import torch
import triton.language as tl
from torch import Tensor

from regpipe.core.kernels.cuda.jit import get_thread_indices, kernel, launch_kernel, to_kernel_input, unravel_index


def apply_stencil(volumes: Tensor, identity_weight: float, laplacian_weight: float, scale: Tensor) -> Tensor:
    volumes, scale = to_kernel_input(volumes), to_kernel_input(scale)
    out, voxel_count = torch.empty_like(volumes), scale.numel()
    arguments = (volumes, scale, out, float(identity_weight), float(laplacian_weight), *scale.shape)
    launch_kernel(_stencil, voxel_count, out.numel() // voxel_count, *arguments)
    return out


@kernel
def _stencil(
    volumes: tl.tensor, scale: tl.tensor, out: tl.tensor, identity: float, laplacian: float, a: int, b: int, c: int
) -> None:
    voxel = get_thread_indices()
    mask, offset = voxel < a * b * c, tl.program_id(1).to(tl.int64) * a * b * c + voxel
    x, y, z = unravel_index(voxel, b, c)
    pointer = volumes + offset
    centre = tl.load(pointer, mask, 0.0)
    # A neighbour outside the volume takes the centre's value, which gives a Neumann boundary.
    neighbours = tl.load(pointer - b * c, mask & (x > 0), centre) + tl.load(pointer + b * c, mask & (x < a - 1), centre)
    neighbours += tl.load(pointer - c, mask & (y > 0), centre) + tl.load(pointer + c, mask & (y < b - 1), centre)
    neighbours += tl.load(pointer - 1, mask & (z > 0), centre) + tl.load(pointer + 1, mask & (z < c - 1), centre)
    value = identity * centre + laplacian * (neighbours - 6 * centre)
    tl.store(out + offset, tl.load(scale + voxel, mask, 0.0) * value, mask)
