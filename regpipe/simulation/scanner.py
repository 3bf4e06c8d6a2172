"""Simulated acquisition: head position, slice profile, bias field and noise."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from regpipe.core.affine import build_affine
from regpipe.core.filters import smooth_volume
from regpipe.core.grid import Grid, build_header_grid
from regpipe.core.volume import Volume
from regpipe.simulation.head import draw_texture

_FIELD_OF_VIEW_MM = np.array([204, 240, 192])
_HEAD_CENTER_MM = np.array([0, -18, 12])
_IN_PLANE_MM = 1.5
_SIGMA_PER_FWHM = 1 / 2.355


@dataclass(frozen=True, eq=False)
class Scanner:
    """`grid` is axial, and `pose` maps the head's points to the scanner's."""

    grid: Grid
    pose: np.ndarray

    @classmethod
    def draw_random(cls, rng: np.random.Generator) -> Self:
        spacing = np.array([_IN_PLANE_MM, _IN_PLANE_MM, rng.choice([2, 3, 4])])
        shape = tuple((_FIELD_OF_VIEW_MM / spacing).astype(int).tolist())
        grid = build_header_grid(shape, build_affine(spacing, _HEAD_CENTER_MM - _FIELD_OF_VIEW_MM / 2))
        return cls(grid, draw_rigid_transform(rng, max_mm=4, max_degrees=5))

    @property
    def fine_grid(self) -> Grid:
        """The grid of the ideal image, over which a thick slice averages."""
        return self.grid.with_spacing(_IN_PLANE_MM)


def draw_rigid_transform(rng: np.random.Generator, max_mm: float, max_degrees: float) -> np.ndarray:
    """A 4x4 matrix. The limits apply to each axis."""
    matrix = build_affine(shift=rng.uniform(-max_mm, max_mm, 3))
    matrix[:3, :3] = Rotation.from_rotvec(rng.uniform(-max_degrees, max_degrees, 3), degrees=True).as_matrix()
    return matrix


def acquire_image(ideal: Volume, slice_grid: Grid, rng: np.random.Generator) -> Volume:
    """Add a slice profile, a bias field, Rician noise and an arbitrary gain to an image whose white matter is 1."""
    signal = smooth_volume(ideal, _SIGMA_PER_FWHM * slice_grid.spacing, slice_grid).data
    signal *= np.exp(0.08 * draw_texture(rng, slice_grid, 80))
    real, imaginary = rng.uniform(0.02, 0.04) * rng.standard_normal((2, *signal.shape), np.float32)
    return Volume((rng.uniform(200, 600) * np.hypot(signal + real, imaginary)).astype(np.int16), slice_grid)
