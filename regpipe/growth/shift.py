"""The displacement of normal-appearing tissue relative to the skull."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from regpipe.core.affine import apply_affine
from regpipe.growth.midline import Plane
from regpipe.growth.resampled_scan import STRIDE_2, ResampledScan, compute_lesion_distances
from regpipe.growth.uncertainty import Z_95

BANDS_MM = ((0, 10), (10, 20), (20, 40))
"""The ranges of distance from the tumor over which the displacement is averaged."""
DISPLACED_MM = 2
"""Tissue with a larger displacement counts as displaced."""

_TANGENTIAL_WEIGHT = 0.2  # relative to displacement along the skull's normal
_FULL_WEIGHT_DISTANCE_MM = 60
_OUTLIER_SCALE_MM = 0.5
_REWEIGHTING_COUNT = 5
_MIN_MIDLINE_FRACTION = 0.975  # of `smoothed_brain`: about 10 mm below the surface
_MIDLINE_POINT_COUNT = 6  # about a square centimeter
_PLANE_ERROR_MM = 3  # the standard error of the midline's position, including the field's blur across it
_MIN_SHIFT_ERROR_MM = 0.15

type VectorField = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class DisplacementSamples:
    """n samples, `spacing_mm` apart, of the brain that is normal-appearing in two sessions.

    Attributes:
        points: (3, n) in the mm of `head_affine`.
        vectors: `field` at `points`.
        field: The displacement relative to the skull, at any such points.
        tumor_distances: In mm from either session's tumor; infinite if there is none.
        tissue_ml: The volume that each sample represents.
        smoothed_brain: As in `ResampledScan`.
    """

    points: np.ndarray
    vectors: np.ndarray
    field: VectorField
    tumor_distances: np.ndarray
    tissue_ml: np.ndarray
    smoothed_brain: np.ndarray
    spacing_mm: float

    @property
    def band_means_mm(self) -> tuple[float | None, ...]:
        """The mean magnitude in each of `BANDS_MM`."""
        magnitudes, distances = np.linalg.norm(self.vectors, axis=0), self.tumor_distances
        bands = (magnitudes[(distances > near) & (distances <= far)] for near, far in BANDS_MM)
        return tuple(float(band.mean()) if band.size else None for band in bands)

    @property
    def displaced_ml(self) -> float:
        """A sample near the threshold counts in part, so that rounding the field does not change the sum."""
        excess_mm = np.linalg.norm(self.vectors, axis=0) - DISPLACED_MM
        return float(self.tissue_ml @ np.interp(excess_mm, (-0.1, 0.1), (0, 1)))

    def compute_midline_shift(self, midline: Plane) -> tuple[float, float, float] | None:
        """The rightward displacement of the part of the midline that moved most, and the bounds of its 95% interval."""
        is_deep = self.smoothed_brain > _MIN_MIDLINE_FRACTION
        offsets = midline.compute_distances(self.points)
        if not (on_plane := is_deep & (abs(offsets) <= self.spacing_mm / 2)).any():
            return None
        normal = midline.normal[:, None]
        projected = self.points[:, on_plane] - normal * offsets[on_plane]
        planes = [
            np.sort(midline.normal @ self.field(projected + step * self.spacing_mm * normal)) for step in (-1, 0, 1)
        ]
        left, extremes, right = (
            np.array([plane[:_MIDLINE_POINT_COUNT].mean(), plane[-_MIDLINE_POINT_COUNT:].mean()]) for plane in planes
        )
        side = abs(extremes).argmax()
        distances = self.tumor_distances[is_deep]
        margin = Z_95 * math.hypot(
            (midline.normal @ self.vectors[:, is_deep][:, distances >= np.median(distances)]).std(),
            _PLANE_ERROR_MM * (right - left)[side] / (2 * self.spacing_mm),
            _MIN_SHIFT_ERROR_MM,
        )
        # If parts of the midline have moved similarly far in opposite directions, either may be the largest.
        candidates = extremes[abs(extremes) >= abs(extremes[side]) - margin]
        return float(extremes[side]), float(candidates.min() - margin), float(candidates.max() + margin)


def sample_displacements(before: ResampledScan, after: ResampledScan, csf: np.ndarray) -> DisplacementSamples:
    """Swapping the sessions negates the vectors, and changes nothing else. `csf` is their mean CSF fraction."""
    distances, spacing = compute_lesion_distances([before, after]), 2 * before.spacing
    normal = (before.brain & after.brain)[STRIDE_2] & (distances > 0)
    distances = distances[normal] - spacing.min() / 4  # the boundary lies between the samples

    affine = before.head_affine
    points = apply_affine(affine @ before.grid.affine, 2 * np.array(np.nonzero(normal)))

    def compute_vectors(points: np.ndarray) -> np.ndarray:
        points = apply_affine(np.linalg.inv(affine), points)
        return affine[:3, :3] @ (after.scan.nonlinear_field(points) - before.scan.nonlinear_field(points))

    brain = (before.smoothed_brain[STRIDE_2] + after.smoothed_brain[STRIDE_2]) / 2
    surface = ~(before.deep_brain & after.deep_brain)[STRIDE_2][normal]
    gradients = np.stack([gradient[normal][surface] for gradient in np.gradient(brain)])
    normals = np.linalg.solve(before.grid.transform(affine).affine[:3, :3].T, gradients)
    vectors = compute_vectors(points)
    skull_motion = _fit_skull_motion(points[:, surface], vectors[:, surface], normals, distances[surface])
    return DisplacementSamples(
        points=points,
        vectors=vectors - skull_motion(points),
        field=lambda points: compute_vectors(points) - skull_motion(points),
        tumor_distances=distances,
        tissue_ml=4 * ((before.voxel_ml + after.voxel_ml) * (1 - csf))[STRIDE_2][normal],
        smoothed_brain=brain[normal],
        spacing_mm=float(spacing.mean()),
    )


def _fit_skull_motion(
    points: np.ndarray, vectors: np.ndarray, normals: np.ndarray, tumor_distances: np.ndarray
) -> VectorField:
    """The small rigid part of (3, n) `vectors`: the rigid alignment follows the brain, and so hides some of its shift.

    A robust fit at the surface's `points`, mostly far from the tumor, and mostly along `normals`, as a brain can slide.
    """
    center, axes = points.mean(axis=1, keepdims=True), np.eye(3)[:, :, None]

    def build_modes(points: np.ndarray) -> np.ndarray:
        rotations = np.cross(axes, (points - center)[None] / 100, axis=1)
        return np.concatenate([np.broadcast_to(axes, rotations.shape), rotations])

    normals = normals / (np.linalg.norm(normals, axis=0) + 1e-9)

    def damp_tangential(field: np.ndarray) -> np.ndarray:
        along_normals = (normals * field).sum(axis=-2, keepdims=True)
        return _TANGENTIAL_WEIGHT * field + (1 - _TANGENTIAL_WEIGHT) * normals * along_normals

    design, target = damp_tangential(build_modes(points)), damp_tangential(vectors)
    weights = distance_weights = np.minimum(tumor_distances / _FULL_WEIGHT_DISTANCE_MM, 1) ** 2
    for _ in range(_REWEIGHTING_COUNT):
        weighted = (design * weights).reshape(6, -1)
        parameters = np.linalg.lstsq(weighted @ design.reshape(6, -1).T, weighted @ target.ravel())[0]
        residuals = target - np.tensordot(parameters, design, 1)
        weights = distance_weights / (1 + (residuals**2).sum(axis=0) / _OUTLIER_SCALE_MM**2)
    return lambda points: np.tensordot(parameters, build_modes(points), 1)
