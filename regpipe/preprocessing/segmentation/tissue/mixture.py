"""Built-in tissue segmentation: a Gaussian mixture with a hidden Markov random field, fitted by mean-field EM.

The model is FAST's (Zhang, Brady and Smith, IEEE TMI 2001), with partial-volume components between CSF and GM. It
uses no atlas: the labels score registrations, and an atlas would favor the affine alignment.
"""

from dataclasses import dataclass

import numpy as np

from regpipe.core.filters import smooth_volume
from regpipe.core.threads import limit_threads
from regpipe.core.volume import Volume, find_bounding_box
from regpipe.errors import ImplausibleError, InputError

_CSF, _GM, _WM = range(3)  # row indices of every per-class array
_BIDS_LABELS = np.array([3, 1, 2], np.int32)

# One row per Gaussian component: its fractions of CSF, GM and WM. It belongs to the class with the largest fraction.
# Without the mixed components, CSF takes the outer cortex on T1, and WM takes it on FLAIR.
_TISSUE_FRACTIONS = np.array([[1, 0, 0], [0.8, 0.2, 0], [0.6, 0.4, 0], [0.4, 0.6, 0], [0.2, 0.8, 0], *np.eye(3)[1:]])
_COMPONENT_CLASSES = _TISSUE_FRACTIONS.argmax(axis=1)
# Fixed: where the GM and WM peaks overlap, estimated weights let one class absorb the other.
_COMPONENT_WEIGHTS = np.array([0.05, 0.05, 0.05, 0.05, 0.05, 0.4, 0.35])
_OUTLIER_DENSITY = 1e-3

_NORMALIZATION_PERCENTILES = (0.5, 90)  # mapped to intensities 0 and 1
_BIN_WIDTH = 1 / 256
_BIN_CENTERS = np.arange(0, 2, _BIN_WIDTH)
_MAX_CSF_MEAN = 0.45  # also the initial threshold of CSF
_INITIAL_VARIANCE = 0.07**2
_WM_FRACTION = 0.4  # of GM and WM together, in adults

_ITERATION_COUNT = 6
_MIXTURE_UPDATE_COUNT = 4  # per iteration
_POTTS_WEIGHT_MM = 0.5  # divided by the distance to a neighbor
_CSF_PROXIMITY_SIGMA_MM = 2.5
_CSF_PROXIMITY_WEIGHT = 15
_MIN_VOXEL_COUNT = 100


@limit_threads(None)  # BLAS rounds differently on several threads
def fit_tissue_mixture(image: Volume, mask: Volume, contrast: str, name: str) -> Volume:
    """Return int32 labels on the grid of `image`: 1 GM, 2 WM and 3 CSF inside `mask`, and 0 outside.

    Args:
        image: Intensities of any scale and offset. Only a linear residual bias field is estimated here.
        mask: Boolean, on the same grid: the brain without the tumor.
        contrast: "T1" or "FLAIR".
        name: The prefix of error messages.

    Raises:
        InputError: If `contrast` is unknown, the grids differ, or an intensity in `mask` is not finite.
        ImplausibleError: If `mask` is nearly empty, or its intensities do not form three classes.
    """
    _validate_inputs(image, mask, contrast, name)
    box = find_bounding_box(mask.data)
    cropped_mask = mask.crop(box)
    intensities = _normalize_intensities(image.data[box][cropped_mask.data], name)
    initial_posteriors = _initialize_posteriors(intensities, contrast, name)
    classes = _fit_posteriors(initial_posteriors, intensities, cropped_mask, contrast).argmax(axis=0)
    if (class_count := np.count_nonzero(np.bincount(classes))) < 3:
        raise ImplausibleError(f"{name}: tissue segmentation found {class_count} of 3 classes in the {contrast} image")
    labels = np.zeros(image.grid.shape, np.int32)
    labels[box][cropped_mask.data] = _BIDS_LABELS[classes]
    return image.with_data(labels)


def _validate_inputs(image: Volume, mask: Volume, contrast: str, name: str) -> None:
    if contrast not in ("T1", "FLAIR"):
        raise InputError(f"{name}: tissue segmentation requires contrast 'T1' or 'FLAIR', not {contrast!r}")
    if mask.data.dtype != bool or not mask.grid.matches(image.grid):
        raise InputError(f"{name}: tissue segmentation requires a boolean mask on the grid of the image")
    if (voxel_count := np.count_nonzero(mask.data)) < _MIN_VOXEL_COUNT:
        raise ImplausibleError(
            f"{name}: the mask has {voxel_count} voxels; tissue segmentation requires at least {_MIN_VOXEL_COUNT}"
        )
    if not np.isfinite(image.data[mask.data]).all():
        raise InputError(f"{name}: the {contrast} image has NaN or infinite intensities inside the mask")


def _normalize_intensities(values: np.ndarray, name: str) -> np.ndarray:
    values = values.astype(np.float32)
    low, high = np.percentile(values, _NORMALIZATION_PERCENTILES).tolist()
    if low == high:
        raise ImplausibleError(f"{name}: the image has the constant intensity {low:g} in most of the mask")
    return (values.clip(low, low + 2 * (high - low)) - low) / (high - low)


def _fit_posteriors(posteriors: np.ndarray, intensities: np.ndarray, mask: Volume, contrast: str) -> np.ndarray:
    """Refine `posteriors`, the (3, n) class probabilities of the n voxels of `mask` in C order."""
    means = posteriors @ intensities / posteriors.sum(axis=1).clip(1)
    mixture = _Mixture(np.array([0.1, *means[1:]]), _INITIAL_VARIANCE)
    potts_prior, bias_field = _PottsPrior(mask), _BiasField(mask.data)
    # On FLAIR, WM has the intensity of GM mixed with a little CSF, and only the distance to CSF separates them.
    wm_penalty = _CSF_PROXIMITY_WEIGHT * _smooth_in_mask(posteriors[_CSF], mask) if contrast == "FLAIR" else None
    corrected = intensities
    bins = _quantize_intensities(corrected)
    for _ in range(_ITERATION_COUNT):
        histograms = np.array([np.bincount(bins, weights, len(_BIN_CENTERS)) for weights in posteriors])
        for _ in range(_MIXTURE_UPDATE_COUNT):
            mixture.update_parameters(histograms)
        bias_field.update_gain(corrected, posteriors, mixture)
        corrected = intensities / bias_field.gain
        bins = _quantize_intensities(corrected)
        logits = mixture.compute_log_likelihoods().take(bins, axis=1)
        potts_prior.add_logits(logits, posteriors)
        if wm_penalty is not None:
            logits[_WM] -= wm_penalty
            _constrain_wm_fraction(logits)
        logits -= logits.max(axis=0)
        posteriors = np.exp(logits, out=logits)
        posteriors /= posteriors.sum(axis=0)
    return posteriors


def _initialize_posteriors(intensities: np.ndarray, contrast: str, name: str) -> np.ndarray:
    """Threshold CSF, and split the other voxels midway between the expected medians of GM and WM."""
    is_csf = intensities < _MAX_CSF_MEAN
    wm_scores = intensities if contrast == "T1" else -intensities
    gm_median, wm_median = np.quantile(wm_scores[~is_csf], [(1 - _WM_FRACTION) / 2, 1 - _WM_FRACTION / 2]).tolist()
    if gm_median == wm_median:
        raise ImplausibleError(f"{name}: the {contrast} image has one intensity for both GM and WM")
    is_wm = ~is_csf & (wm_scores > (gm_median + wm_median) / 2)
    return np.array([is_csf, ~is_csf & ~is_wm, is_wm], np.float32)


def _quantize_intensities(intensities: np.ndarray) -> np.ndarray:
    return (intensities / _BIN_WIDTH + 0.5).clip(0, len(_BIN_CENTERS) - 1).astype(np.intp)


def _smooth_in_mask(values: np.ndarray, mask: Volume) -> np.ndarray:
    """Gaussian-filter (n,) values of the voxels of `mask`, with 0 outside it."""
    dense = np.zeros(mask.grid.shape, np.float32)
    dense[mask.data] = values
    return smooth_volume(mask.with_data(dense), _CSF_PROXIMITY_SIGMA_MM).data[mask.data]


def _constrain_wm_fraction(logits: np.ndarray) -> None:
    """Offset the WM logits so that WM takes `_WM_FRACTION` of the non-CSF voxels: FLAIR has one peak for GM and WM."""
    log_odds = (logits[_WM] - logits[_GM])[logits[_CSF] < logits[_GM:].max(axis=0)]
    if log_odds.size:
        logits[_WM] -= np.quantile(log_odds, 1 - _WM_FRACTION)


@dataclass
class _Mixture:
    """The (3,) mean intensities of pure CSF, GM and WM, and the variance that all components share."""

    means: np.ndarray
    variance: float

    def compute_log_likelihoods(self) -> np.ndarray:
        """Return the (3, bins) log joint density of class and intensity. Intensities below the CSF mean count as it."""
        _, class_densities = self._compute_densities(_BIN_CENTERS.clip(self.means[_CSF]))
        return np.log(class_densities).astype(np.float32)

    def update_parameters(self, histograms: np.ndarray) -> None:
        """Run one EM step on (3, bins) posterior-weighted histograms."""
        densities, class_densities = self._compute_densities(_BIN_CENTERS)
        counts = densities * (histograms / class_densities)[_COMPONENT_CLASSES]
        counts[:, 0] = 0  # clipped voxels, such as the background inside a loose mask
        # The identity is one pseudo-observation at each current mean, which keeps an empty class solvable.
        normal_matrix = _TISSUE_FRACTIONS.T * counts.sum(axis=1) @ _TISSUE_FRACTIONS + np.eye(3)
        self.means = np.linalg.solve(normal_matrix, _TISSUE_FRACTIONS.T @ counts @ _BIN_CENTERS + self.means)
        self.means[_CSF] = min(self.means[_CSF], _MAX_CSF_MEAN)
        squared_error = (counts * self._compute_residuals(_BIN_CENTERS) ** 2).sum()
        self.variance = max(float(squared_error / (counts.sum() + 1)), _BIN_WIDTH**2)

    def _compute_residuals(self, intensities: np.ndarray) -> np.ndarray:
        return intensities - (_TISSUE_FRACTIONS @ self.means)[:, None]

    def _compute_densities(self, intensities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted densities by component, and by class with a uniform density for outliers added."""
        gaussians = np.exp(-(self._compute_residuals(intensities) ** 2) / (2 * self.variance))
        densities = _COMPONENT_WEIGHTS[:, None] * gaussians / np.sqrt(2 * np.pi * self.variance)
        membership = np.eye(3)[:, _COMPONENT_CLASSES]
        return densities, membership @ (densities + _OUTLIER_DENSITY * _COMPONENT_WEIGHTS[:, None])


class _PottsPrior:
    """The mean-field term of a Potts model on the six face neighbors, weighted by inverse distance."""

    def __init__(self, mask: Volume) -> None:
        padded = np.pad(mask.data, 1)  # so that a flat index plus a stride never reaches another row's voxels
        self._mask, self._strides = padded.ravel(), (padded[0].size, padded.shape[2], 1)
        self._weights = (_POTTS_WEIGHT_MM / mask.grid.spacing).tolist()
        self._values, self._sums = np.zeros((2, padded.size), np.float32)

    def add_logits(self, logits: np.ndarray, posteriors: np.ndarray) -> None:
        """Add the term to (3, n) `logits`, relative to CSF. Updates are synchronous, so voxel order has no effect."""
        values, plane_size = self._values, self._strides[0]
        for row in (_GM, _WM):
            values[self._mask] = posteriors[row] - posteriors[_CSF]
            for start in range(plane_size, len(values) - plane_size, plane_size):  # a plane fits in the CPU's cache
                x, y, z = (
                    weight * (values[start - stride :][:plane_size] + values[start + stride :][:plane_size])
                    for weight, stride in zip(self._weights, self._strides, strict=True)
                )
                np.add(x + y, z, out=self._sums[start:][:plane_size])
            logits[row] += self._sums[self._mask]


class _BiasField:
    """A multiplicative field that is linear in position. `gain` holds its (n,) values, with a mean of 1.

    Quadratic terms would absorb contrast between the central WM and the peripheral GM.
    """

    def __init__(self, mask: np.ndarray) -> None:
        coordinates = np.broadcast_arrays(*np.indices(mask.shape, np.float32, sparse=True))  # faster than np.nonzero
        self._basis = np.array([values[mask] for values in coordinates])
        self._basis -= self._basis.mean(axis=1, keepdims=True)
        self._inverse_gram = np.linalg.pinv(self._basis @ self._basis.T, hermitian=True)
        self.gain = np.ones_like(self._basis[0])

    def update_gain(self, corrected: np.ndarray, posteriors: np.ndarray, mixture: _Mixture) -> None:
        """Take one least-squares step on the relative residuals of GM and WM, without outliers and partial volumes."""
        relative_residuals = np.zeros_like(corrected)
        for row in (_GM, _WM):
            mean = max(float(mixture.means[row]), _MAX_CSF_MEAN)
            residuals = corrected - mean
            residuals *= abs(residuals) < 2.5 * mixture.variance**0.5
            relative_residuals += posteriors[row] * residuals / mean
        coefficients = self._inverse_gram @ (self._basis @ relative_residuals)
        self.gain = (self.gain + coefficients @ self._basis).clip(0.5, 2)
