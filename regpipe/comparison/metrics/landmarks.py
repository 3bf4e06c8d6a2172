"""BraTS-Reg's landmark scores, implemented from their description: the challenge's scoring code is not public."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

_TOLERANCE_MM = 1e-3


class LandmarkScore(NamedTuple):
    """Over one case's landmarks: the median and mean error, and the fraction whose error decreased."""

    median_mm: float
    mean_mm: float
    robustness: float

    def __str__(self) -> str:
        return f"median error {self.median_mm:.2f} mm, mean {self.mean_mm:.2f} mm, robustness {self.robustness:.2f}"


def score_landmarks(
    baseline: Mapping[str, np.ndarray], follow_up: Mapping[str, np.ndarray], transformed: Mapping[str, np.ndarray]
) -> LandmarkScore:
    """Score the follow-up's `transformed` landmarks against `baseline`. All are in mm, by name."""
    before, after = (
        np.array([np.linalg.norm(points[name] - baseline[name]) for name in baseline])
        for points in (follow_up, transformed)
    )
    return LandmarkScore(float(np.median(after)), float(after.mean()), float(np.mean(after < before - _TOLERANCE_MM)))


def average_scores(scores: Iterable[LandmarkScore]) -> LandmarkScore:
    """Each score's mean over cases."""
    return LandmarkScore(*np.mean(list(scores), axis=0).tolist())
