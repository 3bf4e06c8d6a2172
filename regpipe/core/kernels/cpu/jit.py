"""Compilation, caching and multithreading of the CPU kernels."""

from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys

from regpipe.core.threads import get_thread_count, parallel_map

# Not "nnan" or "ninf": NaN marks invalid voxels.
_FAST_MATH = {"contract", "reassoc", "nsz", "arcp"}
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": _FAST_MATH, "no_cfunc_wrapper": True}
_MIN_VALUES_PER_SLAB = 100_000
# numba invalidates its cache by a kernel's own file only, and would miss a changed inlined function or option.
_SOURCE_HASH = sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()

# Inlined by LLVM: numba's own inlining compiles slowly.
compile_inline = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)


class _SharedCache(FunctionCache):
    """numba's disk cache, made safe for concurrent processes.

    numba numbers a function's overloads in order of compilation. Two processes that compile for different CPUs or
    argument types can take the same number, and later ones then load the wrong code. Here, file names are hashes.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = SimpleNamespace(
            load=lambda key: self._get_cache_file(key).load(key),
            save=lambda key, code: self._get_cache_file(key).save(key, code),
        )

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Skip the base class's import of all lowering modules, which takes longer than reading three scans."""
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)

    def _get_cache_file(self, key: object) -> IndexDataCacheFile:
        variant = sha256(repr((key, _SOURCE_HASH, numba.__version__)).encode()).hexdigest()[:16]
        return IndexDataCacheFile(self.cache_path, f"{self._impl.filename_base}.{variant}", _SOURCE_HASH)


def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, and cache on disk if any of numba's cache directories is writable."""
    compiled = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):
        compiled._cache = _SharedCache(function)
    return compiled


def run_in_slabs(function: Callable[..., None], size: int, value_count: int, *arguments: Any) -> None:
    """Call `function(start, stop, *arguments)` in parallel on a partition of `range(size)`.

    `value_count` limits the number of slabs: for few values, a thread's overhead exceeds its gain.
    """
    slab_count = max(min(4 * get_thread_count(), size, value_count // _MIN_VALUES_PER_SLAB), 1)
    edges = [size * slab // slab_count for slab in range(slab_count + 1)]
    parallel_map(lambda span: function(*span, *arguments), pairwise(edges))


def as_float32(array: np.ndarray) -> np.ndarray:
    """A C-contiguous, writable float32 array. Any other array type would trigger a recompilation."""
    return np.require(array, np.float32, ["C", "W"])
