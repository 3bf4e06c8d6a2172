"""The two-sided Wilcoxon signed-rank test with an exact p-value for small samples, even with ties."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

MAX_EXACT_COUNT = 50
_SIGNIFICANT_DIGITS = 12


class SignedRankResult(NamedTuple):
    """The number of non-zero differences, the rank sums of the positive and the negative ones, and the p-value."""

    nonzero_count: int
    positive_sum: float
    negative_sum: float
    p: float


def run_signed_rank_test(first: np.ndarray, second: np.ndarray, min_count: int = 0) -> SignedRankResult:
    """Test the non-zero differences `first - second`. With fewer than `min_count` of them, p is NaN."""
    scale = 10.0 ** math.floor(math.log10(max(abs(first).max(), abs(second).max()) or 1))
    differences = np.round((first - second) / scale, _SIGNIFICANT_DIGITS)  # so that 0.3 - 0.2 ties with 0.2 - 0.1
    differences = differences[differences != 0]
    ranks = pd.Series(abs(differences)).rank().to_numpy()
    p = _compute_p_value(np.sign(differences) * ranks) if len(ranks) >= min_count else math.nan
    return SignedRankResult(len(ranks), float(ranks[differences > 0].sum()), float(ranks[differences < 0].sum()), p)


def compute_min_sample_size(threshold: float) -> int:
    """The fewest non-zero differences with which p can reach `threshold`: n of one sign give 2 / 2^n."""
    return math.ceil(math.log2(2 / threshold))


def _compute_p_value(signed_ranks: np.ndarray) -> float:
    ranks = abs(signed_ranks)
    if len(ranks) > MAX_EXACT_COUNT or len(np.unique(ranks)) == len(ranks) > 0:
        from scipy import stats  # it takes a second to load, and a small cohort has no test

        return float(
            stats.wilcoxon(signed_ranks, method="exact" if len(ranks) <= MAX_EXACT_COUNT else "asymptotic").pvalue
        )
    # With ties, scipy is exact only by enumerating all 2^n sign patterns. Count them by rank sum, in half ranks.
    counts = np.zeros(round(ranks.sum() - abs(signed_ranks.sum())) + 1)
    counts[0] = 1
    for step in (2 * ranks).astype(int):
        counts[step:] += counts[:-step].copy()
    return min(1.0, 2 * float(counts.sum()) / 2 ** len(ranks))
