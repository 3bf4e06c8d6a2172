"""Voxel scale factors between two sessions, from displacements along the normal of the brain's surface.

An affine registration of the whole brain takes mass effect for a scale of up to 3%. The skull constrains only the
normal displacement, and only near the surface, so the fit ignores all other displacement.
"""

from dataclasses import dataclass

import numpy as np

from regpipe.core.affine import apply_affine, build_anchored_affine, build_rotation
from regpipe.core.sampling import sample_volume
from regpipe.core.volume import Volume

_PATCH_SIZE = 6  # voxels per axis
_MIN_PATCH_VOXELS = 15
_MIN_PATCH_COUNT = 40
_DAMPING = 0.05
_MATCHING_ITERATIONS = 5
_REWEIGHTING_ITERATIONS = 10
_MAX_FIT_ITERATIONS = 6
_LINEAR_LOG_SCALE = 0.015  # a larger update is followed by another iteration


@dataclass(frozen=True, eq=False)
class SurfaceFit:
    """A rigid transform with a scale along each array axis of the moving image.

    Attributes:
        affine: The 4x4 map from fixed to moving RAS points.
        log_scales: By axis; positive where the moving image is larger.
        relative_residual: The robust standard deviation of the unexplained displacement, over the brain's radius.
    """

    affine: np.ndarray
    log_scales: np.ndarray
    relative_residual: float

    def average_log_scale(self, axes: np.ndarray) -> float:
        """`axes` has 1 for each axis to include, and 0 for the others."""
        return float(axes @ self.log_scales / axes.sum())


def fit_surface_scales(
    fixed: Volume, moving: Volume, depth: np.ndarray, region: np.ndarray, initial: SurfaceFit
) -> SurfaceFit | None:
    """Match patches of `region` by translation, and refine `initial` to fit them. None if too few patches match.

    `depth` increases towards the brain's center. It and `region` lie on the grid of `fixed`. NaN voxels are ignored.
    """
    gradients = np.array(np.gradient(fixed.data))
    is_sample, to_ras = region & np.isfinite(gradients.sum(axis=0) + fixed.data), fixed.grid.inverse[:3, :3].T
    indices = np.array(np.nonzero(is_sample))
    patch_keys = np.ravel_multi_index(tuple(indices // _PATCH_SIZE), fixed.grid.shape)
    _, labels, voxel_counts = np.unique(patch_keys, return_inverse=True, return_counts=True)
    if len(voxel_counts) < _MIN_PATCH_COUNT:
        return None

    def sum_patches(values: np.ndarray) -> np.ndarray:
        return np.transpose([np.bincount(labels, row) for row in values.reshape(-1, len(labels))])

    points, values = apply_affine(fixed.grid.affine, indices), fixed.data[is_sample]
    gradients, center = to_ras @ gradients[:, is_sample], points.mean(axis=1)
    normals = -sum_patches(to_ras @ np.array(np.gradient(depth))[:, is_sample])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12
    offsets = sum_patches(points) / voxel_counts[:, None] - center
    hessians = sum_patches(gradients[:, None] * gradients).reshape(-1, 3, 3)
    hessians += (_DAMPING * np.trace(hessians, axis1=1, axis2=2)[:, None, None] / 3 + 1e-9) * np.eye(3)

    fit, moving_axes = initial, moving.grid.remove_shear().affine[:3, :3] / moving.grid.spacing
    for _ in range(_MAX_FIT_ITERATIONS):
        shifts = np.zeros_like(offsets)
        for _ in range(_MATCHING_ITERATIONS):
            residuals = sample_volume(moving, apply_affine(fit.affine, points + shifts[labels].T)) - values
            shifts -= np.linalg.solve(hessians, sum_patches(gradients * np.nan_to_num(residuals))[..., None])[..., 0]
        is_matched = sum_patches(np.isfinite(residuals))[:, 0] >= _MIN_PATCH_VOXELS
        if is_matched.sum() < _MIN_PATCH_COUNT:
            return None
        axes = np.linalg.solve(fit.affine[:3, :3], moving_axes)
        axes /= np.linalg.norm(axes, axis=0)
        design = np.c_[(normals @ axes) * (offsets @ axes), normals, np.cross(offsets, normals)][is_matched]
        update, residual_mm = _solve_robustly(design, (normals * shifts).sum(axis=1)[is_matched])
        log_scales, translation, rotation = np.split(update, 3)
        matrix = build_rotation(rotation) @ axes @ np.diag(np.exp(log_scales)) @ np.linalg.inv(axes)
        affine = fit.affine @ build_anchored_affine(matrix, center, center + translation)
        fit = SurfaceFit(affine, fit.log_scales + log_scales, residual_mm / np.linalg.norm(offsets, axis=1).mean())
        if abs(log_scales).max() < _LINEAR_LOG_SCALE:
            break
    return fit


def _solve_robustly(design: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, float]:
    """Least squares with Cauchy weights. Returns the solution and the residuals' robust standard deviation."""
    weights = np.ones(len(targets))
    for _ in range(_REWEIGHTING_ITERATIONS):
        solution = np.linalg.lstsq((design.T * weights) @ design, (design.T * weights) @ targets, 1e-9)[0]
        residuals = targets - design @ solution
        sigma = 1.48 * float(np.median(abs(residuals))) + 0.02
        weights = 1 / (1 + (residuals / (2 * sigma)) ** 2)
    return solution, sigma
