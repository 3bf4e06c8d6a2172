"""N4 (Tustison et al., IEEE TMI 2010), with ITK's settings.

ITK fits its B-splines to scattered points. On a regular grid the same fit is separable, and far faster.
"""

from collections.abc import Sequence

import numpy as np

from regpipe.core.kernels import cpu

_BIN_COUNT, _FFT_SIZE = 200, 512
_BIAS_FIELD_FWHM = 0.15  # of the histogram of the log field
_WIENER_NOISE = 0.01


def estimate_log_bias_field(image: np.ndarray, mask: np.ndarray, iteration_counts: Sequence[int]) -> np.ndarray:
    """Return the log of the multiplicative bias field of `image`, which must be positive and not constant in `mask`.

    The cubic B-spline has one span per axis at the first level of `iteration_counts`, and doubles them at each next.
    """
    log_values, field, residual = np.log(image[mask]), np.zeros(mask.shape), np.zeros(mask.shape)
    for level, iteration_count in enumerate(iteration_counts):
        bases = [_build_spline_basis(size, 2**level) for size in mask.shape]
        # Lee, Wolberg and Shin's approximation: a control point is the weighted mean of its per-voxel solutions.
        fit_matrices = [(basis**3 / (basis**2).sum(axis=1, keepdims=True)).T for basis in bases]
        weights = cpu.apply_separable(mask, [(basis**2).T for basis in bases])
        for _ in range(iteration_count):
            corrected = log_values - field[mask]
            residual[mask] = corrected - _sharpen_histogram(corrected)
            sums = cpu.apply_separable(residual, fit_matrices)
            field += cpu.apply_separable(np.divide(sums, weights, out=0 * weights, where=weights > 0), bases)
    return field


def _build_spline_basis(size: int, span_count: int) -> np.ndarray:
    """(size, span_count + 3) weights of a uniform cubic B-spline from the first voxel to the last."""
    distances = abs(np.linspace(0, span_count, size)[:, None] - np.arange(-1, span_count + 2))
    return (((2 - distances).clip(0) ** 3 - 4 * (1 - distances).clip(0) ** 3) / 6).astype(np.float32)


def _sharpen_histogram(log_values: np.ndarray) -> np.ndarray:
    """Return each value's expectation without the bias field, by Wiener deconvolution of the histogram."""
    bins, bin_width = np.arange(_FFT_SIZE), np.ptp(log_values) / (_BIN_COUNT - 1)
    positions = (log_values - log_values.min()) / bin_width + (_FFT_SIZE - _BIN_COUNT) // 2
    lower_bins, fractions = positions.astype(int), positions % 1
    histogram = np.bincount(lower_bins, 1 - fractions, _FFT_SIZE) + np.bincount(lower_bins + 1, fractions, _FFT_SIZE)

    fwhm = _BIAS_FIELD_FWHM / bin_width
    gaussian = 2 * np.sqrt(np.log(2) / np.pi) / fwhm * 0.5 ** (2 * np.minimum(bins, _FFT_SIZE - bins) / fwhm) ** 2
    transfer = np.fft.rfft(gaussian).real
    sharpened = np.fft.irfft(np.fft.rfft(histogram) * transfer / (transfer**2 + _WIENER_NOISE)).clip(0)
    sums, weights = np.fft.irfft(np.fft.rfft([bins * sharpened, sharpened]) * transfer)
    expected = np.divide(sums, weights, out=bins.astype(float), where=weights > 1e-9 * weights.max())
    return log_values + bin_width * (np.interp(positions, bins, expected) - positions)
