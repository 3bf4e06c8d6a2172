"""Similarity measures for aligned volumes."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from regpipe.core.filters import build_box_matrices
from regpipe.core.kernels import cpu
from regpipe.core.threads import parallel_map

SSIM_WINDOW = 7
SSIM_RANGE = 6.0  # three standard deviations each way: fixed, so that methods and groups can be compared


def compute_mean_dice(masks: Sequence[np.ndarray]) -> float | None:
    """The mean over pairs. A pair of empty masks has no Dice; None if no pair has one."""
    sizes = [np.count_nonzero(mask) for mask in masks]
    scores = [
        2 * np.count_nonzero(masks[i] & masks[j]) / (sizes[i] + sizes[j])
        for i, j in combinations(range(len(masks)), 2)
        if sizes[i] + sizes[j]
    ]
    return float(np.mean(scores)) if scores else None


def compute_mean_ssim(images: Sequence[np.ndarray], centers: np.ndarray, step: int = 1) -> float:
    """Each z-scored image's structural similarity to their mean, over the windows centered in a mask.

    As in scikit-image, windows are uniform and variances are unbiased. Images are zero-padded. Only every
    `step`th center along each axis is used.
    """
    matrices = [matrix[::step] for matrix in build_box_matrices(centers.shape, SSIM_WINDOW)]
    centers = centers[::step, ::step, ::step]
    bessel_factor = SSIM_WINDOW**3 / (SSIM_WINDOW**3 - 1)
    c1, c2 = (0.01 * SSIM_RANGE) ** 2, (0.03 * SSIM_RANGE) ** 2

    def compute_local_mean(volume: np.ndarray) -> np.ndarray:
        return cpu.apply_separable(volume, matrices)[centers]

    template = sum(images[1:], images[0]) / len(images)
    template_mean, template_square = compute_local_mean(template), compute_local_mean(template * template)

    def compute_ssim(image: np.ndarray) -> float:
        image_mean = compute_local_mean(image)
        squared_means = image_mean**2 + template_mean**2
        variances = bessel_factor * (compute_local_mean(image * image) + template_square - squared_means)
        covariance = bessel_factor * (compute_local_mean(image * template) - image_mean * template_mean)
        numerator = (2 * image_mean * template_mean + c1) * (2 * covariance + c2)
        return float(np.mean(numerator / ((squared_means + c1) * (variances + c2))))

    return float(np.mean(parallel_map(compute_ssim, images)))
