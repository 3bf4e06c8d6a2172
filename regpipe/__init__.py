"""Groupwise registration of longitudinal glioma MRI."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from regpipe.core.version import __version__
from regpipe.errors import InputError

if TYPE_CHECKING:
    from regpipe.pipeline.loading import load
    from regpipe.pipeline.subject import register
    from regpipe.spaces.apply import apply

__all__ = ["InputError", "__version__", "apply", "load", "register"]

_MODULES = {"register": "regpipe.pipeline.subject", "load": "regpipe.pipeline.loading", "apply": "regpipe.spaces.apply"}


def __getattr__(name: str) -> Any:
    """Import numpy and numba only when a function is used, so that `regpipe --help` starts quickly."""
    if name not in _MODULES:
        raise AttributeError(f"module 'regpipe' has no attribute {name!r}")
    return resolve_name(f"{_MODULES[name]}:{name}")
