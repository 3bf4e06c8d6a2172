"""Local contrast normalization, after which squared differences approximate local cross-correlation."""

import numpy as np
from numpy.typing import ArrayLike

from regpipe.core.filters import build_gaussian_matrices, build_interpolation_matrices
from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import Array, Backend


class MaskedWindow:
    """Normalized convolution: Gaussian means on `grid`, weighted by `weight` and sampled on `target_grid`.

    Attributes:
        coverage: The mean weight in each window, on `target_grid`.
    """

    def __init__(self, backend: Backend, weight: Array, grid: Grid, target_grid: Grid, sigma_mm: ArrayLike) -> None:
        self._blur = backend.build_filter(build_gaussian_matrices(grid, target_grid, sigma_mm))
        self._weight, self.coverage = weight, self._blur(weight)
        self.coverage += 1e-6

    def compute_mean(self, image: Array) -> Array:
        total = self._blur(image * self._weight)
        total /= self.coverage
        return total


def compute_local_contrast(
    backend: Backend, image: Array, weight: Array, grid: Grid, window_mm: float, floor: float
) -> Array:
    """`image` minus its local mean, divided by its local standard deviation, both weighted by `weight`.

    `floor`, in the image's units, is added to the deviation in quadrature, so that noise is not amplified.
    """
    coarse_grid = grid.with_spacing(np.maximum(grid.spacing, window_mm))
    window = MaskedWindow(backend, weight, grid, coarse_grid, window_mm)
    upsample = backend.build_filter(build_interpolation_matrices(coarse_grid, grid))
    contrast = image - upsample(window.compute_mean(image))
    contrast *= upsample(1 / backend.xp.sqrt(window.compute_mean(contrast * contrast) + floor**2))
    return contrast
