"""Intensity statistics and normalization."""

import numpy as np

from regpipe.core.filters import smooth_volume, upsample_volume
from regpipe.core.kernels.cpu.holes import fill_holes
from regpipe.core.volume import Volume


def compute_foreground_mask(scan: Volume) -> Volume:
    """All voxels except the constant padding from the scanner, resampling or skull stripping."""
    data = scan.data
    faces = np.concatenate([data.take([0, -1], axis).ravel() for axis in range(3)])
    values, counts = np.unique(faces, return_counts=True)
    foreground = data != values[counts.argmax()]
    # Slice by slice: where the field of view cuts the head, a dark ventricle connects to the background in 3D.
    axial_axis = int(np.argmax(abs(scan.grid.affine[2, :3]) / scan.grid.spacing))
    for plane in np.moveaxis(foreground, axial_axis, 0):
        if plane.any():
            plane[:] = fill_holes(plane)
    return scan.with_data(foreground)


def estimate_black_level(values: np.ndarray) -> float:
    """The intensity of zero signal: 0, unless over 10% of `values` are negative, as in a z-scored image."""
    return float(np.percentile(values, 0.1)) if np.mean(values < 0) > 0.1 else 0.0


def subtract_black_level(scan: Volume, mask: Volume) -> Volume:
    """The result is non-negative, and 0 outside `mask`, which must not be empty."""
    return scan.with_data(np.maximum(scan.data - estimate_black_level(scan.data[mask.data]), 0) * mask.data)


def estimate_tissue_intensity(values: np.ndarray) -> float:
    """The median of the non-negative `values` at or above their mean, or 1 if that is 0."""
    samples = values.ravel()[::7]
    return float(np.median(samples[samples >= samples.mean(dtype=float)])) or 1.0


def divide_by_local_mean(image: Volume, coarse: Volume, tissue: np.ndarray, sigma_mm: float) -> Volume:
    """Divide `image` by the Gaussian-weighted local mean of its tissue.

    `coarse` is the image on a coarser grid with the same axes, and `tissue` a non-empty mask on that grid.
    """
    total, weight = (smooth_volume(coarse.with_data(part), sigma_mm).data for part in (coarse.data * tissue, tissue))
    local_mean = (total + 1e-4 * coarse.data[tissue].mean()) / (weight + 1e-4)
    return image.with_data(image.data / upsample_volume(coarse.with_data(local_mean), image.grid).data)


def flatten_bias_field(head: Volume) -> Volume:
    """An approximate bias correction, sufficient for the brain extraction that precedes N4."""
    grid = head.grid.with_spacing(4)
    for _ in range(2):
        tissue_level = estimate_tissue_intensity(head.data)
        coarse = smooth_volume(head.with_data(np.minimum(head.data, 1.5 * tissue_level)), 1.5, grid)
        air_level = np.percentile(coarse.data, 5)
        tissue = coarse.data >= min(air_level + 0.4 * (tissue_level - air_level), coarse.data.max())
        head = divide_by_local_mean(head, coarse, tissue, 25)
    return head


def correlate_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The correlation of each pair of near zero-mean rows. Two rows of zeros give 1."""
    epsilon = 1e-6 * first.shape[1]
    products = [(a * b).sum(axis=1) + epsilon for a, b in ((first, second), (first, first), (second, second))]
    return products[0] / np.sqrt(products[1] * products[2])


def compute_z_scores(image: np.ndarray, normal_mask: np.ndarray) -> np.ndarray:
    """Standardize over `normal_mask`, after clipping extreme outliers, which would dominate the variance."""
    image = image.astype(np.float32, copy=False)
    values = image[normal_mask]
    low, high = np.percentile(values[:: len(values) // 20_000 + 1], [1, 99]).tolist()
    margin = 3 * (high - low) or np.inf
    limits = np.array([low - margin, high + margin], np.float32)
    values, z_scores = values.clip(*limits, out=values), image.clip(*limits)
    z_scores -= values.mean()
    z_scores /= values.std() or 1
    return z_scores
