import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from regpipe.core.kernels.cpu.holes import fill_holes


@given(seed=st.integers(0, 10**6), axis_count=st.sampled_from([2, 3]), is_transposed=st.booleans())
def test_filling_holes_agrees_with_scipy(seed, axis_count, is_transposed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 14, axis_count)) < rng.uniform(0.3, 0.9)
    mask = mask.T if is_transposed else mask
    np.testing.assert_array_equal(fill_holes(mask), ndimage.binary_fill_holes(mask))
