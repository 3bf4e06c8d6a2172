"""Memoization within a memory budget."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import is_dataclass
from threading import Lock
from typing import Any


class MemoryCache:
    """Keeps the most recently used values whose arrays total at most `max_bytes`. Callers must not modify them."""

    def __init__(self, max_bytes: int) -> None:
        self._free_bytes, self._lock = max_bytes, Lock()
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def get_value[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
        byte_count = _count_bytes(value := compute())
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value, byte_count
                self._free_bytes -= byte_count
            while self._free_bytes < 0:
                self._free_bytes += self._entries.popitem(last=False)[1][1]
        return value


def _count_bytes(value: Any) -> int:
    """The size of the arrays and tensors in nested tuples, dictionaries and dataclasses."""
    if isinstance(value, tuple):
        return sum(map(_count_bytes, value))
    if isinstance(value, dict):
        return _count_bytes(tuple(value.values()))
    return _count_bytes(vars(value)) if is_dataclass(value) else getattr(value, "nbytes", 0)
