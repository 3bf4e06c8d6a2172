from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from regpipe.comparison.wilcoxon import MAX_EXACT_COUNT, compute_min_sample_size, run_signed_rank_test


def run_against_zero(differences):
    return run_signed_rank_test(np.array(differences, float), np.zeros(len(differences)))


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ([1, 2, 3, 4, 5, 6], (6, 21, 0, 2 / 64)),
        ([1, -2, 3, 4, 5, 6], (6, 19, 2, 6 / 64)),  # {}, {1} and {2} sum to 2 or less
        ([0, 0, -1, 1, 2, 2, 3], (5, 13.5, 1.5, 6 / 32)),  # ranks 1.5, 1.5, 3.5, 3.5, 5
        ([-1, 1], (2, 1.5, 1.5, 1)),
        ([0, 0, 0], (0, 0, 0, 1)),
    ],
)
def test_cases_worked_by_hand(differences, expected):
    assert run_against_zero(differences) == expected


@pytest.mark.parametrize("sample_size", [5, 15, MAX_EXACT_COUNT])
def test_p_is_exact_without_ties(sample_size):
    first, second = np.random.default_rng(sample_size).normal([[0.3], [0]], 1, (2, sample_size))
    actual, expected = run_signed_rank_test(first, second), stats.wilcoxon(first, second, method="exact")
    assert (min(actual.positive_sum, actual.negative_sum), actual.p) == pytest.approx(tuple(expected), rel=1e-9)


def test_p_is_asymptotic_for_a_large_sample_with_ties_and_zeros():
    first, second = np.random.default_rng(0).integers(0, [[9], [8]], (2, 300)).astype(float)
    actual, expected = (
        run_signed_rank_test(first, second),
        stats.wilcoxon(first, second, method="asymptotic", correction=False),
    )
    assert (min(actual.positive_sum, actual.negative_sum), actual.p) == pytest.approx(tuple(expected), rel=1e-9)


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=10).filter(any))
def test_with_ties_p_is_the_fraction_of_sign_patterns_at_least_as_extreme(differences):
    nonzero = np.array([difference for difference in differences if difference])
    ranks = stats.rankdata(abs(nonzero))
    sums = np.array(list(product((-1, 1), repeat=len(nonzero)))) @ ranks
    assert run_against_zero(differences).p == pytest.approx(np.mean(abs(sums) >= abs(np.sign(nonzero) @ ranks)))


@pytest.mark.parametrize("scale", [1e-14, 1, 1e5])
def test_rounding_noise_breaks_no_tie(scale):
    first, second = scale * np.array([[0.3, 0.1, 0.1 + 0.2, 0.9], [0.2, 0.2, 0.3, 0.4]])
    assert run_signed_rank_test(first, second)[:3] == (3, 4.5, 1.5)


@pytest.mark.parametrize(("pair_count", "min_count"), [(1, 6), (3, 7), (10, 9), (66, 12), (435, 15)])
def test_the_minimum_sample_size_is_the_smallest_that_reaches_the_threshold(pair_count, min_count):
    assert compute_min_sample_size(0.05 / pair_count) == min_count
    assert (
        run_against_zero([1] * min_count).p * pair_count
        <= 0.05
        < run_against_zero([1] * (min_count - 1)).p * pair_count
    )
