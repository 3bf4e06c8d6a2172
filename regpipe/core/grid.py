"""Image geometry."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, permutations, product
from math import prod

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from regpipe.core.affine import apply_affine, build_affine

type Shape = tuple[int, ...]
type Box = tuple[slice, ...]

REVERSED_AXES = [2, 1, 0, 3]
"""Reorders an affine's columns from a file's (i, j, k) to an array's (k, j, i), and back."""

RAS_AFFINE = np.eye(4)[:, REVERSED_AXES]
"""The affine of a 1 mm RAS file: the array axes point superior, anterior and right."""


@dataclass(frozen=True, eq=False)
class Grid:
    """A lattice of voxel centers. `affine` maps an index into a C-ordered array of `shape` to RAS mm.

    Arrays keep the voxel order of the file, so their axes are NIfTI's (k, j, i), as in SimpleITK.
    """

    shape: Shape
    affine: np.ndarray

    @property
    def spacing(self) -> np.ndarray:
        """In mm, per array axis."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine))) / 1000

    @cached_property
    def inverse(self) -> np.ndarray:
        """The 4x4 map from RAS mm to array indices."""
        return np.linalg.inv(self.affine)

    def get_points(self, dtype: DTypeLike = float) -> np.ndarray:
        """All voxel centers, (3, *shape) in RAS mm."""
        *steps, origin = self.affine[:3].T.reshape(4, 3, 1, 1, 1)
        planes, rows, columns = (
            step * index for step, index in zip(steps, np.indices(self.shape, sparse=True), strict=True)
        )
        return (origin + planes).astype(dtype) + (rows + columns).astype(dtype)

    def get_corners(self) -> np.ndarray:
        """The centers of the corner voxels, (3, 8) in RAS mm."""
        return apply_affine(self.affine, np.transpose(list(product(*((0, n - 1) for n in self.shape)))))

    def matches(self, other: "Grid") -> bool:
        """Whether the two have the same voxels, up to the rounding in file headers."""
        return self.shape == other.shape and np.allclose(self.get_corners(), other.get_corners(), rtol=0, atol=0.01)

    def transform(self, matrix: np.ndarray) -> "Grid":
        """Apply a 4x4 RAS transform to the voxel positions."""
        return Grid(self.shape, matrix @ self.affine)

    def crop(self, box: Box) -> "Grid":
        """The voxels in `box`, which may extend beyond the grid."""
        shape = tuple(int(extent.stop - extent.start) for extent in box)
        return Grid(shape, self.affine @ build_affine(shift=[extent.start for extent in box]))

    def split_into_slabs(self, voxel_count: int) -> list["Grid"]:
        """Split along the first axis into slabs of about `voxel_count` voxels and at least two planes."""
        plane_count, *plane_shape = self.shape
        slab_count = np.clip(prod(self.shape) // voxel_count, 1, plane_count // 2 or 1)
        edges = np.linspace(0, plane_count, slab_count + 1).astype(int)
        return [self.crop((slice(*bounds), *(slice(0, size) for size in plane_shape))) for bounds in pairwise(edges)]

    def with_spacing(self, spacing: ArrayLike) -> "Grid":
        """A grid with the same axes and origin and `spacing` in mm, which covers this grid."""
        scale = np.asarray(spacing) / self.spacing
        shape = np.ceil((np.array(self.shape) - 1) / scale - 1e-4).astype(int) + 1
        return Grid(tuple(shape.tolist()), self.affine @ build_affine(scale))

    def remove_shear(self) -> "Grid":
        """The nearest grid with orthogonal axes, which ITK requires."""
        left, _, right = np.linalg.svd(self.affine[:3, :3] / self.spacing)
        affine = self.affine.copy()
        affine[:3, :3] = left @ right * self.spacing
        affine[:3, 3] += (self.affine - affine)[:3, :3] @ (np.array(self.shape) - 1) / 2
        return Grid(self.shape, affine)

    def reorient(self, axes: np.ndarray) -> "Grid":
        """The same voxels, with the axes permuted and flipped to best match the columns of `axes`."""
        cosines = (axes[:3, :3] / np.linalg.norm(axes[:3, :3], axis=0)).T @ (self.affine[:3, :3] / self.spacing)
        order = list(max(permutations(range(3)), key=lambda order: abs(cosines[range(3), order]).sum()))
        shape, is_flipped = np.array(self.shape)[order], cosines[range(3), order] < 0
        flip = build_affine(np.where(is_flipped, -1, 1), is_flipped * (shape - 1))
        return Grid(tuple(shape.tolist()), self.affine[:, [*order, 3]] @ flip)

    def enclose_points(self, points: np.ndarray, margin_mm: float = 0) -> "Grid":
        """The bounding box of (3, n) RAS points plus a margin, on this lattice. It may extend beyond the grid."""
        indices, margin = apply_affine(self.inverse, points), margin_mm / self.spacing
        first, last = np.floor(indices.min(1) - margin + 1e-4), np.ceil(indices.max(1) + margin - 1e-4)
        return self.crop(tuple(slice(int(a), int(b) + 1) for a, b in zip(first, last, strict=True)))


def build_header_grid(shape: tuple[int, ...], affine: np.ndarray) -> Grid:
    """The grid of a file with this (i, j, k) shape and affine."""
    return Grid(tuple(shape[2::-1]), np.asarray(affine, float)[:, REVERSED_AXES])
