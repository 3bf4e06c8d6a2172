"""Making expansion additive over the sessions of a series, by a least-squares adjustment of its pairwise estimates.

One region for a whole series would be additive too, but would measure a small early tumor with the noise of the large
late one.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_MIN_ERROR_ML = 0.01


class Estimate(NamedTuple):
    value_ml: float = 0
    standard_error_ml: float = 0


def list_pairs(indices: Sequence[int]) -> list[tuple[int, int]]:
    """The pairs that are 1, 2, 4, ... positions apart, so that errors do not accumulate along a long series."""
    lags = (2**exponent for exponent in range((len(indices) - 1).bit_length()))
    return [pair for lag in lags for pair in zip(indices, indices[lag:], strict=False)]


def fit_added_volumes(estimates: Mapping[tuple[int, int], Estimate], tumor_ml: Mapping[int, float]) -> dict[int, float]:
    """For each session of `tumor_ml`, a volume in ml whose differences fit the `estimates` of expansion.

    A tumor has added between nothing and its own volume, so no expansion exceeds the later tumor, and no contraction
    the first.
    """
    indices, volumes_ml = np.array(list(tumor_ml)), np.array(list(tumor_ml.values()))
    added_ml = np.zeros(len(indices))
    if pairs := list_pairs(list(tumor_ml)):
        values_ml, errors_ml = np.transpose([estimates[pair] for pair in pairs])
        design = np.array([1.0 * (indices == later) - (indices == first) for first, later in pairs])
        weights = 1 / errors_ml.clip(_MIN_ERROR_ML)
        added_ml = np.linalg.lstsq(weights[:, None] * design, weights * values_ml)[0]
    offset_ml = (added_ml.min() + (added_ml - volumes_ml).max()) / 2
    return dict(zip(tumor_ml, (added_ml - offset_ml).clip(0, volumes_ml).tolist(), strict=True))
