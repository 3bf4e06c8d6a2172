"""Array backends: numpy on the CPU, torch on CUDA.

Algorithms are written once, in the API that the two share. Only kernels have several implementations.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from regpipe.core.grid import Shape
from regpipe.core.threads import get_thread_count, parallel_map
from regpipe.errors import InputError

Array = Any
"""A numpy array or a torch tensor."""
type State = tuple[Array, ...]


def run_iterations(update: Callable[..., State], state: State, count: int) -> State:
    """Apply `state = update(*state)` `count` times.

    A backend may record `update` once and replay it. So it must return new arrays of the same shapes and dtypes, have
    no side effects, and copy nothing between host and device.
    """
    for _ in range(count):
        state = update(*state)
    return state


@dataclass(frozen=True)
class Backend:
    """`xp` is numpy or torch; `kernels` is this package's `cpu` (numba), `pytorch` or `cuda` (Triton)."""

    xp: ModuleType
    kernels: ModuleType
    device: str
    run_iterations: Callable[[Callable[..., State], State, int], State] = run_iterations

    def to_device(self, array: Array) -> Array:
        """An array as float32 on the device."""
        return self.xp.asarray(array, dtype=self.xp.float32, device=self.device)

    def build_index_grid(self, shape: Shape) -> Array:
        """The identity transform as indices, (3, *shape)."""
        axes = (self.xp.arange(size, dtype=self.xp.float32, device=self.device) for size in shape)
        return self.xp.stack(self.xp.meshgrid(*axes, indexing="ij"))

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(self.xp.asarray(array, device="cpu"))

    def to_scalar(self, value: Array) -> Array:
        """A 0-d array as a float for numpy. A tensor is returned unchanged: reading it would synchronize the device."""
        return float(value) if self.xp is np else value

    def build_filter(self, matrices: Sequence[np.ndarray]) -> Callable[[Array], Array]:
        """A separable filter: one matrix for each of the last three axes."""
        return partial(self.kernels.apply_separable, matrices=[self.to_device(matrix) for matrix in matrices])

    def map(self, function: Callable[[int], Any], count: int) -> list[Any]:
        """Apply `function` to `range(count)`: on threads for numpy, whose operators are single-threaded."""
        return parallel_map(function, range(count)) if self.xp is np else list(map(function, range(count)))


def get_numpy_backend() -> Backend:
    return Backend(np, import_module("regpipe.core.kernels.cpu"), "cpu")


def get_torch_backend(device: str) -> Backend:
    """Plain torch operations, which autograd can differentiate."""
    torch = import_module("torch")
    if torch.get_num_threads() != get_thread_count():
        torch.set_num_threads(get_thread_count())
    return Backend(torch, import_module("regpipe.core.kernels.pytorch"), device)


def create_cuda_backend() -> Backend:
    """Triton kernels and CUDA graphs, without gradients. Not yet run on a GPU, so `select_backend` does not use it."""
    return replace(
        get_torch_backend("cuda"),
        kernels=import_module("regpipe.core.kernels.cuda"),
        run_iterations=import_module("regpipe.core.kernels.cuda.graphs").replay_iterations,
    )


def select_backend(device: str) -> Backend:
    """The backend for "cpu", "cuda" or "auto", which means CUDA if torch can use it."""
    check_device(device)
    if device != "cpu" and is_gpu_visible() and import_module("torch").cuda.is_available():
        return get_torch_backend("cuda")
    if device == "cuda":
        raise InputError("device 'cuda' was requested, but torch finds no usable GPU")
    return get_numpy_backend()


def check_device(device: str) -> None:
    """Reject an unknown or unavailable device without importing torch."""
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"device {device!r} is unknown: choose auto, cpu or cuda")
    if device == "cuda" and not is_gpu_visible():
        raise InputError("device 'cuda' was requested, but this machine has no usable GPU")


def is_gpu_visible() -> bool:
    """Query the driver directly: importing torch takes as long as a registration on the CPU."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False
