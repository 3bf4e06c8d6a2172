"""How Triton kernels are compiled and launched. Each kernel computes one output element per thread."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_THREADS_PER_WARP = 32
_WARP_COUNT = 8
_BLOCK_SIZE = tl.constexpr(_THREADS_PER_WARP * _WARP_COUNT)


def kernel(function: Callable[..., None]) -> Any:
    """Compile once for all shapes. By default, Triton recompiles when a size's divisibility by 16 changes."""
    parameters = signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is not tl.constexpr])


def launch_kernel(function: Any, element_count: int, batch_size: int, *arguments: Any) -> None:
    """Run `element_count` threads for each of `batch_size` items. `tl.program_id(1)` is the item's index."""
    block_count = -(-element_count // _BLOCK_SIZE.value)
    function[block_count, batch_size](*arguments, num_warps=_WARP_COUNT, enable_fp_fusion=True)


def to_kernel_input(tensor: Tensor) -> Tensor:
    """The tensor as contiguous float32, the only layout that kernels are compiled for."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError("Triton kernels have no gradients, but a tensor has requires_grad=True: use torch_backend")
    return tensor.float().contiguous()


@triton.jit
def get_thread_indices() -> tl.tensor:
    """The flat element indices of this block's threads. In the last block, some exceed the element count."""
    return tl.program_id(0) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)


@triton.jit
def unravel_index(index: tl.tensor, b: int, c: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The three indices of a flat index into an (a, b, c) array."""
    return index // (b * c), index // c % b, index % c
