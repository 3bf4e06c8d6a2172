import threading
import time
import weakref

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from regpipe.core.threads import limit_threads, parallel_map


@pytest.mark.parametrize("thread_count", [1, 3])
def test_nested_calls_keep_order_and_obey_the_thread_limit(thread_count):
    thread_ids = set()

    def multiply_slowly(a, b):
        thread_ids.add(threading.get_ident())
        time.sleep(0.002)
        return a * b

    with limit_threads(thread_count):
        table = parallel_map(lambda a: parallel_map(lambda b: multiply_slowly(a, b), range(5)), range(6))
        assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {1}
    assert table == [[a * b for b in range(5)] for a in range(6)]
    assert len(thread_ids) <= thread_count


def test_error_of_the_lowest_index_is_raised():
    def raise_error(item):
        time.sleep(0.05 if item == 0 else 0)
        raise ValueError(item)

    with limit_threads(3), pytest.raises(ValueError, match="0"):
        parallel_map(raise_error, range(3))


def test_call_on_a_busy_pool_releases_its_arrays():
    started, finished = threading.Barrier(2), threading.Barrier(2)

    def map_over_array():
        array = np.zeros(3)
        parallel_map(array.__getitem__, range(3))
        return weakref.ref(array)

    def is_array_freed(_):
        started.wait(10)
        freed = map_over_array()() is None
        finished.wait(10)
        return freed

    with limit_threads(2):
        assert parallel_map(is_array_freed, range(2)) == [True, True]
