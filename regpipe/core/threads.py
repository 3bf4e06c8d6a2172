"""One thread limit for the whole process.

Kernels release the GIL and run on this module's pool. BLAS is limited to one thread, because its idle threads spin and
would starve the pool. Libraries with their own pools are passed `get_thread_count()`.
"""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

from threadpoolctl import threadpool_limits

_thread_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_thread_count() -> int:
    """The number of threads that may run at once: by default, the cores in this process's affinity mask."""
    return _thread_count


@contextmanager
def limit_threads(thread_count: int | None) -> Iterator[None]:
    """Use at most `thread_count` threads inside the block. None keeps the current limit."""
    global _thread_count
    previous_count, _thread_count = _thread_count, thread_count or _thread_count
    try:
        with threadpool_limits(1, user_api="blas"):
            yield
    finally:
        _thread_count = previous_count


@cache
def _get_pool(worker_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(worker_count, thread_name_prefix="regpipe")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)  # a child has none of its parent's threads


def parallel_map[Item, Output](function: Callable[[Item], Output], items: Iterable[Item]) -> list[Output]:
    """`[function(item) for item in items]` on the pool. The calling thread takes items too, so calls may nest."""
    queue = list(enumerate(items))
    pending = iter(queue)
    outputs: dict[int, Output] = {}
    errors: dict[int, BaseException] = {}

    def process_items() -> None:
        for index, item in pending:
            try:
                outputs[index] = function(item)
            except BaseException as error:
                errors[index] = error
            if errors:
                return

    # A canceled future stays in a busy pool's queue, where a strong reference would keep the caller's arrays alive.
    task, worker_count = weakref.proxy(process_items), _thread_count - 1
    futures = [_get_pool(worker_count).submit(task) for _ in range(min(worker_count, len(queue) - 1))]
    process_items()
    for future in futures:
        if not future.cancel():
            future.result()
    if errors:
        raise errors[min(errors)]  # the one that a sequential loop would have raised
    return [outputs[index] for index in range(len(queue))]
