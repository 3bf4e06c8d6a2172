"""A glioma that grows by expansion, which displaces tissue, and by infiltration, which does not."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from regpipe.core.affine import apply_affine
from regpipe.core.kernels import cpu
from regpipe.io import icbm
from regpipe.simulation import head

CORE_RADIUS_MM = 9
_SKULL_DAMPING_MM = 14
_INTEGRATION_STEPS = 8


@dataclass(frozen=True, eq=False)
class Tumor:
    """A tumor in ICBM space, before any displacement.

    Attributes:
        center: (3, 1) in RAS mm.
        arrival_mm: On the template's grid, the radius of the infiltration front at which each voxel becomes tumor.
    """

    center: np.ndarray
    arrival_mm: np.ndarray

    @classmethod
    def draw_random(cls, rng: np.random.Generator) -> Self:
        white, grid = icbm.load_white_matter().data, icbm.load_white_matter().grid
        sites = apply_affine(grid.affine, np.nonzero((white > 0.9) & (head.get_template_depth().data > 24)))
        center = rng.choice(sites[:, (abs(sites[0]) > 22) & (sites[2] > 0)], axis=1)[:, None]
        distance = head.compute_distances(apply_affine(grid.inverse, center), grid)
        # The front is irregular, advances fastest in white matter, and stops at CSF.
        csf = (1 - white - icbm.load_gray_matter().data).clip(0)
        slowness = (1.25 - 0.3 * white + 4 * csf**2) * np.exp(0.15 * head.draw_texture(rng, grid, 10))
        return cls(center, distance * slowness)

    def compute_fraction(self, front_mm: float) -> np.ndarray:
        """The fraction of each voxel that lies behind the front."""
        return (0.5 + (front_mm - self.arrival_mm) / 4).clip(0, 1)

    def displace_points(self, points: np.ndarray, added_ml: float) -> np.ndarray:
        """Move (3, n) points as the core gains `added_ml`. The inverse is `-added_ml`."""
        step = added_ml / _INTEGRATION_STEPS
        for _ in range(_INTEGRATION_STEPS):
            points = points + step * self._compute_velocity(points + step / 2 * self._compute_velocity(points))
        return points

    def _compute_velocity(self, points: np.ndarray) -> np.ndarray:
        """In mm per ml: incompressible flow from a smoothed point source, damped toward the skull."""
        offset, depth = points - self.center, head.get_template_depth()
        radial = 1000 / (4 * np.pi) * offset / ((offset**2).sum(axis=0) + CORE_RADIUS_MM**2) ** 1.5
        depth_mm = cpu.sample_points(depth.data[None], apply_affine(depth.grid.inverse, points))
        return radial * np.sin(np.pi / 2 * depth_mm.clip(0, _SKULL_DAMPING_MM) / _SKULL_DAMPING_MM) ** 2
