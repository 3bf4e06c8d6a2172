"""Errors that the command line reports without a traceback."""

import errno

OUT_OF_MEMORY_MESSAGES = (
    "out of memory",
    "allocate memory",
    "Failed to allocate",
    "ALLOC_FAILED",
    "bad_alloc",
    "MemoryError",
)
"""Substrings of the out-of-memory messages of torch, ITK, CUDA's libraries, C++ and Python."""


class InputError(ValueError):
    """Invalid input. Each line of the message names a file or an option, and the cause."""


class ImplausibleError(InputError):
    """A readable scan failed a quality check. Cohort commands exclude its session and continue."""


class ToolError(RuntimeError):
    """An external program failed. The message names it, and ends with its last output."""


def is_out_of_memory(error: BaseException) -> bool:
    """Compiled libraries raise a plain RuntimeError, so its message is inspected."""
    if isinstance(error, RuntimeError):
        return any(text in str(error) for text in OUT_OF_MEMORY_MESSAGES)
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
