"""The features that the data term compares: local contrast in normal-appearing tissue."""

import numpy as np

from regpipe.core.filters import build_gaussian_matrices
from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import Array, Backend
from regpipe.core.local_contrast import MaskedWindow, compute_local_contrast
from regpipe.core.volume import find_bounding_box

TUMOR_MARGIN_MM = 1.3
"""A bright rim outside an approximate mask would bias the field. groupnet and the presets were fitted to this value."""
_WINDOW_VOXELS = 1.5  # a wider window lets the scans' different masks bias the local mean
_CONTRAST_FLOOR = 0.15  # in z-scores; local standard deviations well below this are noise
_MIN_COVERAGE = 0.35
_MAX_BLUR_VARIANCE = 9.0


def compute_normal_tissue_mask(
    backend: Backend, brain_mask: Array, tumor_mask: np.ndarray, grid: Grid, margin_mm: float = TUMOR_MARGIN_MM
) -> Array:
    """The brain mask without the tumor and a margin around it."""
    normal_mask = brain_mask != 0
    if tumor_mask.any():
        box = find_bounding_box(tumor_mask, margin=int(3 * margin_mm))
        sigma = margin_mm / 1.28  # a blurred edge falls to a tenth at 1.28 sigma
        blur = backend.build_filter(build_gaussian_matrices(grid.crop(box), grid.crop(box), sigma))
        cropped_tumor = backend.to_device(tumor_mask[box])
        normal_mask[box] &= (blur(cropped_tumor) < 0.1) & (cropped_tumor == 0)
    return normal_mask


def compute_features(
    backend: Backend, image: Array, normal_mask: Array, grid: Grid, level_grid: Grid, blur: np.ndarray
) -> Array:
    """Local contrast on `level_grid`, NaN outside `normal_mask`. `blur` is a variance in mm^2 to add per axis."""
    spacing = float(level_grid.spacing[0])
    window = MaskedWindow(backend, normal_mask, grid, level_grid, np.sqrt((spacing / 2) ** 2 + blur))
    contrast = compute_local_contrast(
        backend, window.compute_mean(image), window.coverage, level_grid, _WINDOW_VOXELS * spacing, _CONTRAST_FLOOR
    )
    contrast[window.coverage < _MIN_COVERAGE] = np.nan
    return contrast


def estimate_relative_blur(backend: Backend, warped: Array, spacing: int) -> np.ndarray:
    """(scans, 3) Gaussian variances in mm^2 that would blur each scan to match the most blurred one, per axis.

    A resampled scan's header does not give its slice thickness. Blurring by a small variance adds half that variance
    times the second derivative, so each warped scan is regressed on the second derivatives of the mean.
    """
    xp = backend.xp

    def subsample_interior(axis: int, offset: int) -> Array:
        starts = [1 + offset * (axis == other_axis) for other_axis in range(3)]
        box = [slice(start, size - 2 + start, 2) for start, size in zip(starts, warped.shape[1:], strict=True)]
        return warped[(slice(None), *box)].reshape(len(warped), -1)

    center = subsample_interior(0, 0)
    mean = center.mean(0)
    derivatives = [(subsample_interior(a, -1) + subsample_interior(a, 1)).mean(0) - 2 * mean for a in range(3)]
    regressors = xp.stack([*derivatives, mean])  # the mean absorbs differences in gain
    is_valid = xp.isfinite(regressors.sum(0))
    regressors, center = regressors[:, is_valid], center[:, is_valid]
    gram, moments = backend.to_host(regressors @ regressors.T), backend.to_host(regressors @ center.T)
    coefficients = np.linalg.lstsq(gram, moments)[0][:3].T
    return (2 * spacing**2 * (coefficients.max(axis=0) - coefficients)).clip(max=_MAX_BLUR_VARIANCE)
