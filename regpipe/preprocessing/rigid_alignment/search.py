"""Multi-start initialization and Gauss-Newton refinement of rigid transforms."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from regpipe.core.affine import apply_affine, build_affine, build_anchored_affine, build_rotation, find_nearest_rotation
from regpipe.core.grid import Grid
from regpipe.core.intensity import correlate_rows
from regpipe.core.sampling import sample_on_grid
from regpipe.core.threads import parallel_map
from regpipe.core.volume import Volume
from regpipe.preprocessing.rigid_alignment.downsampling import DownsampledScan

HIGH_CORRELATION = 0.7
_TOLERANCE_MM = 0.02
_SEARCH_ANGLES = np.radians([-35, 0, 35])
_MIN_OVERLAP_FRACTION = 0.08


def align_brain_masks(
    scans: Sequence[DownsampledScan], estimates: Sequence[np.ndarray], reference: DownsampledScan
) -> list[np.ndarray]:
    """Align the brain masks of scans without anatomy, whose textures hold only noise or a lesion's boundary."""
    affines = [
        build_anchored_affine(find_nearest_rotation(estimate[:3, :3]), reference.centroid, scan.centroid)
        for scan, estimate in zip(scans, estimates, strict=True)
    ]
    return refine_rigid([scan.brain_fraction for scan in scans], affines, reference.brain_fraction.grid, rcond=1e-3)[0]


def initialize_rigid(fixed: DownsampledScan, moving: DownsampledScan, estimate: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the map from fixed to moving RAS points, and its correlation. The search stops at `HIGH_CORRELATION`."""
    best_affine, best_correlation = np.eye(4), -np.inf
    for start in () if moving is fixed else _generate_starts(fixed, moving, estimate):
        affines, (correlation, _) = refine_rigid([fixed.texture, moving.texture], start, fixed.search_grid)
        if correlation > best_correlation + 0.02:
            best_affine, best_correlation = affines[1] @ np.linalg.inv(affines[0]), correlation
        if correlation > HIGH_CORRELATION:
            break
    return best_affine, best_correlation


def _generate_starts(
    fixed: DownsampledScan, moving: DownsampledScan, estimate: np.ndarray
) -> Iterator[list[np.ndarray]]:
    """Yield the outlines' alignment from each of 27 rotations; second, `estimate` itself, which suits partial scans."""
    rotation, center = find_nearest_rotation(estimate[:3, :3]), fixed.centroid
    for angles in sorted(product(_SEARCH_ANGLES, repeat=3), key=np.count_nonzero):
        centered = build_anchored_affine(rotation @ build_rotation(np.array(angles)), center, moving.centroid)
        yield refine_rigid([fixed.outline, moving.outline], [np.eye(4), centered], fixed.search_grid, rcond=1e-5)[0]
        if not any(angles):
            yield [np.eye(4), build_anchored_affine(rotation, center, apply_affine(estimate, center))]


def refine_rigid(
    volumes: list[Volume], affines: list[np.ndarray], grid: Grid, rcond: float = 0.04, max_iterations: int = 30
) -> tuple[list[np.ndarray], np.ndarray]:
    """Register `volumes` to their mean on `grid`. Return the affines, and each volume's correlation with the others.

    Directions whose Hessian eigenvalue is below `rcond` times the largest are not updated: noise would determine them.
    """
    center, half_voxel = grid.get_corners().mean(axis=1), volumes[0].grid.spacing.min() / 2
    positions = (grid.get_points().reshape(3, -1) - center[:, None]).astype(np.float32)
    stencil = [build_affine(shift=shift) for shift in np.vstack([np.zeros(3), np.eye(3), -np.eye(3)]) * half_voxel]

    def sample_stencil(index: int) -> np.ndarray:
        return np.stack([sample_on_grid(volumes[index], affines[index] @ offset, grid) for offset in stencil])

    for _ in range(max_iterations):
        samples = np.stack(parallel_map(sample_stencil, range(len(volumes))))
        is_valid = np.isfinite(samples.sum(axis=1))
        overlap = np.flatnonzero(is_valid.sum(axis=0) >= 2)
        if len(overlap) < max(_MIN_OVERLAP_FRACTION * is_valid.sum(axis=1).max(), 20):
            return affines, np.zeros(len(volumes))
        is_valid = is_valid[:, overlap]
        samples = np.where(is_valid[:, None], samples.take(overlap, axis=2), np.float32(0))
        mean = samples.sum(axis=0) / is_valid.sum(axis=0, dtype=np.float32)
        gradient = (mean[1:4] - mean[4:]) / np.float32(2 * half_voxel)
        radius = np.sqrt(3 * np.mean(positions[:, overlap] ** 2))  # rotations are in mm at this radius
        jacobian = np.concatenate([gradient, np.cross(positions[:, overlap] / radius, gradient, axis=0)])
        residuals = (samples[:, 0] - mean[0]) * is_valid
        weights = is_valid / (1 + residuals**2 / (4 * np.mean(residuals[is_valid] ** 2) + 1e-12))  # Cauchy
        updates = [
            np.linalg.lstsq((jacobian * weight) @ jacobian.T, -jacobian @ (weight * residual), rcond)[0].astype(float)
            for weight, residual in zip(weights, residuals, strict=True)
        ]
        affines = [
            affine @ build_anchored_affine(build_rotation(update[3:] / radius), center, center + update[:3])
            for affine, update in zip(affines, updates, strict=True)
        ]
        if np.abs(updates).max() < _TOLERANCE_MM:
            break
    values = samples[:, 0]
    leave_one_out_means = (values.sum(axis=0) - values) / (is_valid.sum(axis=0) - 1) * is_valid
    return affines, is_valid.any(axis=1) * correlate_rows(values, leave_one_out_means)
