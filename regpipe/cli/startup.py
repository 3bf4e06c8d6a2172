"""Process-wide settings that shorten startup and exit. The Python API applies none of them."""

import atexit
import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_GC_THRESHOLD = 50_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def configure_process() -> None:
    """Call before numpy is imported."""
    # Otherwise BLAS starts a thread for each of the host's cores; see regpipe.core.threads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports create some 300,000 long-lived objects, which the garbage collector would traverse repeatedly.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(_skip_final_collection)
    # glibc would return each freed volume to the kernel, and page faults would then take a tenth of the time.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**28)


def _skip_final_collection() -> None:
    if "torch" not in sys.modules:  # its bindings would report every object as a leak
        gc.freeze()


@contextmanager
def hide_pydicom() -> Iterator[None]:
    """Wrap the imports that load nibabel, which would import pydicom for a header extension that is never read."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("pydicom", None)
    try:
        yield
    finally:
        if modules["pydicom"] is None:
            del modules["pydicom"]
