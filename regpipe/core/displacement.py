"""Displacement fields and their Jacobian determinants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, Self

import numpy as np

from regpipe.core.affine import apply_affine, build_affine
from regpipe.core.grid import Grid
from regpipe.core.kernels import cpu
from regpipe.core.kernels.backend import Array
from regpipe.core.volume import Volume

Extrapolation = Literal["nearest", "affine"]

_AFFINE_CELL_COUNT = 8  # per axis; one is exact, but `warp_volume` could then skip no cell
_FIT_POINTS_PER_AXIS = 16


@dataclass(frozen=True, eq=False)
class DisplacementField:
    """The map p -> p + u(p), with u interpolated linearly on `grid`.

    A field transforms points in one direction, and resamples images in the other.

    Attributes:
        vectors: u, (3, *grid.shape) in RAS mm.
        extrapolation: Outside `grid`, "nearest" repeats the boundary vectors. "affine" also continues the field's
            affine part, as a field that includes a rotation of the head must.
    """

    vectors: np.ndarray
    grid: Grid
    extrapolation: Extrapolation = "nearest"

    @classmethod
    def from_function(
        cls, transform: Callable[[np.ndarray], np.ndarray], grid: Grid, extrapolation: Extrapolation = "nearest"
    ) -> Self:
        """Sample a transform of (3, ...) RAS points on `grid`."""
        points = grid.get_points()
        return cls((transform(points) - points).astype(np.float32), grid, extrapolation)

    @classmethod
    def from_voxel_displacements(cls, displacements: np.ndarray, grid: Grid) -> Self:
        """From (3, *grid.shape) displacements in voxels, along the array's axes."""
        return cls(np.tensordot(grid.affine[:3, :3].astype(np.float32), displacements, 1), grid)

    @classmethod
    def from_affine(cls, matrix: np.ndarray, grid: Grid) -> Self:
        """A 4x4 RAS transform, exact within `grid`."""
        cell_size = np.maximum(np.array(grid.shape) - 1, 1) / _AFFINE_CELL_COUNT
        control_grid = Grid((_AFFINE_CELL_COUNT + 1,) * 3, grid.affine @ build_affine(cell_size))
        return cls.from_function(partial(apply_affine, matrix), control_grid)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Transform (3, ...) RAS points."""
        if len(points) != 3:
            raise ValueError(f"points must have shape (3, ...), not {np.shape(points)}")
        indices = apply_affine(self.grid.inverse, points)
        transformed = points + cpu.sample_points(self.vectors, indices)
        if self.extrapolation == "affine":
            transformed += (self._affine_gradient @ self._compute_overshoot(indices)).reshape(indices.shape)
        return transformed

    def covers(self, points: np.ndarray) -> np.ndarray:
        """Which of (3, n) RAS points need no extrapolation."""
        return ~self._compute_overshoot(apply_affine(self.grid.inverse, points)).any(axis=0)

    def to_voxel_displacements(self) -> np.ndarray:
        """The inverse of `from_voxel_displacements`."""
        return np.tensordot(self.grid.inverse[:3, :3].astype(np.float32), self.vectors, 1)

    def compute_positions(self) -> np.ndarray:
        """The transformed control points, (3, *grid.shape) in RAS mm."""
        return self.grid.get_points() + self.vectors

    def compute_indices(self, grid: Grid) -> np.ndarray:
        """The transformed control points as float32 indices into `grid`."""
        indices = self.grid.transform(grid.inverse).get_points(np.float32)
        indices += (grid.inverse[:3, :3].astype(np.float32) @ self.vectors.reshape(3, -1)).reshape(indices.shape)
        return indices

    def compute_jacobian(self) -> Volume:
        """The Jacobian determinant at the control points, by central differences."""
        axes = self.grid.affine[:3, :3].astype(np.float32)
        derivatives = [
            [derivative + step for derivative, step in zip(np.gradient(component), row, strict=True)]
            for component, row in zip(self.vectors, axes, strict=True)
        ]
        return Volume(compute_determinant(derivatives) / np.linalg.det(axes), self.grid)

    def _compute_overshoot(self, indices: np.ndarray) -> np.ndarray:
        """(3, n) distances in voxels by which (3, ...) indices lie outside the grid."""
        indices = indices.reshape(3, -1)
        return indices - indices.clip(0, np.array(self.grid.shape)[:, None] - 1)

    @cached_property
    def _affine_gradient(self) -> np.ndarray:
        """The 3x3 change in the vectors per voxel, by least squares."""
        axes = [np.linspace(0, size - 1, _FIT_POINTS_PER_AXIS).round().astype(int) for size in self.grid.shape]
        indices = np.reshape(np.meshgrid(*axes), (3, -1))
        return np.linalg.lstsq(np.c_[indices.T, np.ones(indices.shape[1])], self.vectors[:, *indices].T)[0][:3].T


@dataclass(frozen=True, eq=False)
class Deformation:
    """`forward` maps points from the mean space to a linearly aligned scan, so it resamples that scan into the former.

    `noncorrespondence` masks the scan's tissue that is absent from another scan, if the method detects it.
    `near_folding_ml` is the volume in which the group's deformations were weakened, because they nearly folded.
    """

    forward: DisplacementField
    inverse: DisplacementField
    noncorrespondence: Volume | None = None
    near_folding_ml: float = 0.0


def compute_determinant(rows: Sequence[Sequence[Array]]) -> Array:
    """The elementwise determinant of a 3x3 matrix of arrays."""
    (a, b, c), (d, e, f), (g, h, i) = rows
    return a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
