"""A session's tumor mask beside the lesion that its FLAIR shows, at low resolution."""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Self

import numpy as np

from regpipe.core.filters import build_box_matrices, smooth_volume
from regpipe.core.grid import Grid
from regpipe.core.kernels import cpu
from regpipe.core.kernels.cpu.holes import fill_holes
from regpipe.data.session import NormalizedScan

SPACING_MM = 3
_SAMPLE_COUNT = 4000
_REWEIGHTING_COUNT = 6
_MAD_TO_SIGMA = 1.4826
_MIN_LESION_SCORE = 2.2
_MAX_NORMAL_SCORE = 1.5


@dataclass(frozen=True, eq=False)
class LesionMap:
    """Arrays on an isotropic grid with the scan's axes.

    Attributes:
        tumor: The session's mask.
        lesion: Hyperintense regions that are thicker than the cortex, with their holes filled.
        scores: Intensities relative to normal tissue, in robust standard deviations; 0 outside the brain.
    """

    grid: Grid
    tumor: np.ndarray
    lesion: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_scan(cls, scan: NormalizedScan) -> Self:
        strides = np.maximum(2 / scan.image.grid.spacing, 1).astype(int)
        image, brain, tumor = (part.subsample(strides) for part in (scan.image, scan.brain_mask, scan.tumor_mask))
        grid = image.grid.with_spacing(SPACING_MM)
        sums, weights, fractions = (
            smooth_volume(image.with_data(data), SPACING_MM / 2, grid).data
            for data in (image.data * brain.data, brain.data, tumor.data)
        )
        is_brain, scores = weights > 0.5, np.zeros(grid.shape, np.float32)
        if is_brain.any():
            values = sums[is_brain] / weights[is_brain]
            scores[is_brain] = _compute_scores(values, np.argwhere(is_brain), fractions[is_brain] < 0.5)
        return cls(grid, fractions > 0.5, fill_holes(average_neighbors(scores > _MIN_LESION_SCORE) > 0.5), scores)

    @property
    def is_dark(self) -> np.ndarray:
        """CSF, necrosis or a cavity."""
        return self.scores < -_MIN_LESION_SCORE

    @property
    def is_normal(self) -> np.ndarray:
        return (self.scores < _MAX_NORMAL_SCORE) & ~self.is_dark & ~self.lesion

    def measure_ml(self, mask: np.ndarray) -> float:
        return np.count_nonzero(mask) * self.grid.voxel_ml


def average_neighbors(mask: np.ndarray) -> np.ndarray:
    """The fraction of each 3x3x3 neighborhood that lies in `mask`."""
    return cpu.apply_separable(mask, build_box_matrices(mask.shape, 3))


def _compute_scores(values: np.ndarray, indices: np.ndarray, is_unmasked: np.ndarray) -> np.ndarray:
    """Residuals from a robust quadratic fit, which models the bias field of a scan that has skipped N4.

    The fit omits the tumor mask, because it would follow a large lesion. A lesion that the mask misses is an outlier.
    """
    coordinates = [np.ones(len(values), np.float32), *((indices - indices.mean(axis=0)).T / 25).astype(np.float32)]
    design = np.transpose([a * b for a, b in combinations_with_replacement(coordinates, 2)])
    candidates = np.flatnonzero(is_unmasked | (is_unmasked.mean() < 0.5))  # no tumor fills half of the brain
    selected = candidates[:: len(candidates) // _SAMPLE_COUNT + 1]
    samples, rows = values[selected], design[selected]
    residuals = samples - np.median(samples)
    for _ in range(_REWEIGHTING_COUNT):
        sigma = _MAD_TO_SIGMA * np.median(abs(residuals)) + 1e-3
        is_normal = abs(residuals) < 2 * sigma
        coefficients = np.linalg.lstsq(rows[is_normal], samples[is_normal])[0]
        residuals = samples - rows @ coefficients
    return (values - design @ coefficients) / sigma
