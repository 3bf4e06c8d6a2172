"""Lesion candidates in one scan: large blobs that are much brighter or darker than the surrounding tissue."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from regpipe.core.filters import smooth_volume, upsample_volume
from regpipe.core.grid import Grid
from regpipe.core.kernels.cpu.holes import fill_holes
from regpipe.core.volume import Volume

_DENOISING_SIGMA_MM = 1.2
_BIAS_SIGMA_MM = 12
_INITIAL_THRESHOLDS = (1.2, 1.5)  # a large lesion inflates the first estimates of the standard deviation
_BRIGHT_THRESHOLD, _BRIGHT_RADIUS_MM = 2.0, 6  # thicker than the cortex
_DARK_THRESHOLD, _DARK_RADIUS_MM = 1.5, 12  # thicker than most ventricles
_EDGE_FRACTION = 0.45
MIN_STD = 0.1  # of the z-scores, for images without noise or texture


@dataclass(frozen=True, eq=False)
class LesionCandidates:
    """One scan on a coarse grid, with masks of its `brain` and of its `bright` and `dark` candidates.

    Attributes:
        image: Standardized over normal tissue; 0 outside `brain`.
        z_scores: The same after bias correction.
    """

    image: np.ndarray
    z_scores: np.ndarray
    brain: np.ndarray
    bright: np.ndarray
    dark: np.ndarray

    @classmethod
    def from_image(cls, scan: Volume, brain_mask: np.ndarray, grid: Grid) -> Self:
        """`scan` is z-scored and skull-stripped, and `grid` has the same axes."""
        smoothed, coverage = (
            smooth_volume(scan.with_data(part), _DENOISING_SIGMA_MM, grid).data for part in (scan.data, brain_mask)
        )
        image, brain = smoothed / (coverage + 1e-6), coverage > 0.5
        mean, std = _estimate_mean_and_std(image[brain])
        image = (image - mean) * brain
        z_scores = image / std
        for threshold in _INITIAL_THRESHOLDS:
            normal = brain & ~_detect_blobs(Volume(z_scores, grid), threshold, _BRIGHT_RADIUS_MM)
            corrected = image - estimate_bias_field(Volume(image, grid), normal & (z_scores > -_DARK_THRESHOLD))
            mean, std = _estimate_mean_and_std(corrected[normal])
            z_scores = (corrected - mean) / std * brain
        bright = _detect_blobs(Volume(z_scores, grid), _BRIGHT_THRESHOLD, _BRIGHT_RADIUS_MM)
        darkness = Volume(-z_scores * (coverage > 0.9), grid)  # without the brain's rim, which is dark too
        dark = _detect_blobs(darkness, _DARK_THRESHOLD, _DARK_RADIUS_MM)
        return cls(image / std, z_scores, brain, fill_holes(bright), dark)  # filling adds a necrotic core


def estimate_bias_field(image: Volume, mask: np.ndarray) -> np.ndarray:
    """The additive low-frequency component of `image` inside `mask`. It decays to 0 far from `mask`."""
    coarse = image.grid.with_spacing(_BIAS_SIGMA_MM * 2 / 3)
    smoothed, coverage = (
        smooth_volume(image.with_data(part), _BIAS_SIGMA_MM, coarse).data for part in (image.data * mask, mask)
    )
    return upsample_volume(Volume(smoothed / (coverage + 0.01), coarse), image.grid).data


def _estimate_mean_and_std(values: np.ndarray) -> tuple[float, float]:
    """Estimate from the shortest interval that holds half of the values. A large tumor biases the quartiles."""
    values = np.sort(values[:: len(values) // 20_000 + 1])
    if not (half := len(values) // 2):
        return 0, 1
    first = np.argmin(values[half : 2 * half] - values[:half])
    low, high = values[[first, first + half]].tolist()
    return (low + high) / 2, max((high - low) / 1.349, MIN_STD)


def _detect_blobs(z_scores: Volume, threshold: float, radius_mm: float) -> np.ndarray:
    """The voxels above `threshold` in or next to a ball of such voxels, out to about half of the blob's peak."""

    def blur(data: np.ndarray) -> np.ndarray:
        return smooth_volume(z_scores.with_data(data), radius_mm / 2).data

    is_above = z_scores.data > threshold
    core = blur(is_above) > 0.75  # the fraction of a Gaussian that lies within two sigmas
    if not core.any():
        return core
    core_weight = blur(core)
    return is_above & (core_weight > 0.02) & (z_scores.data * core_weight > _EDGE_FRACTION * blur(core * z_scores.data))
