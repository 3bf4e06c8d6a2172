import numpy as np

from regpipe.core.cache import MemoryCache
from regpipe.core.grid import Grid
from regpipe.core.volume import Volume


def test_least_recently_used_values_are_evicted_beyond_the_budget():
    cache, computed = MemoryCache(2500), []

    def get_volume(key, size=1000):
        return cache.get_value(key, lambda: computed.append(key) or (Volume(np.zeros(size, "u1"), grid),))

    grid = Grid((1, 1, 1), np.eye(4))
    for key in "abacab":
        get_volume(key)
    assert computed == list("abcb")
    assert get_volume("oversized", 3000) is not get_volume("oversized", 3000)
