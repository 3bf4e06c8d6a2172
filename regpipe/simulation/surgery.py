"""A simulated resection: the images months later, and the displacement of tissue."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from regpipe.core.affine import apply_affine
from regpipe.core.filters import smooth_volume
from regpipe.core.grid import Grid
from regpipe.core.volume import Volume
from regpipe.simulation.anatomy import Anatomy
from regpipe.simulation.flow import solve_potential_flow
from regpipe.simulation.head import compute_depth, compute_distances, draw_texture

_SKULL_DAMPING_MM = 15


@dataclass(frozen=True, eq=False)
class Surgery:
    """A resection, before any deformation.

    Attributes:
        distance: Millimeters from the cavity on the anatomy's grid; negative inside it.
        center, entry: The cavity's centroid and the opening in the cortex, as array indices.
    """

    anatomy: Anatomy
    distance: np.ndarray
    center: np.ndarray
    entry: np.ndarray

    @classmethod
    def draw_random(cls, anatomy: Anatomy, rng: np.random.Generator) -> Self:
        """Resect the core first, then much of the rest of the lesion, and a corridor to the nearest cortex."""
        grid = anatomy.grid
        priority = smooth_volume(Volume(anatomy.lesion + 0.5 * anatomy.core, grid), 4).data
        priority *= np.exp(0.2 * draw_texture(rng, grid, 14))
        resected_count = rng.uniform(0.5, 1) * anatomy.lesion.sum()
        removed = priority > np.quantile(priority[priority > 0.02], 1 - resected_count / np.sum(priority > 0.02))
        center = np.argwhere(removed).mean(axis=0)
        cortex = np.argwhere((anatomy.depth < 0) & (anatomy.depth > -2 * grid.spacing[0]))
        entry = cortex[np.linalg.norm(cortex - center, axis=1).argmin()]
        corridor, radius_mm = np.linspace(center, entry, 8), rng.uniform(6, 10)
        for point in corridor:
            removed |= compute_distances(point, grid) < radius_mm
        return cls(anatomy, -compute_depth(Volume(removed, grid)).data, center, entry)

    def simulate_follow_up(self, rng: np.random.Generator) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The follow-up's ideal images, and the mask of their abnormal tissue."""
        anatomy, grid = self.anatomy, self.anatomy.grid
        tissue = (anatomy.depth / 2).clip(0, 1) * (1 - smooth_volume(Volume(anatomy.csf, grid), 1).data)

        def draw_margin(width_mm: float, irregularity: float, blur_mm: float) -> np.ndarray:
            front = width_mm * np.exp(irregularity * draw_texture(rng, grid, 16))
            return (0.5 + (front - self.distance) / blur_mm).clip(0, 1)

        cavity = (0.5 - self.distance / grid.spacing[0]).clip(0, 1)
        resolved = (rng.uniform(0, 1) + 0.4 * draw_texture(rng, grid, 24)).clip(0, 1)
        gliosis = rng.uniform(0.6, 0.95) * draw_margin(rng.uniform(3, 10), 0.6, 5) * tissue
        rim = draw_margin(rng.uniform(1, 3), 0.5, 1.5) * tissue
        lesion, debris = smooth_volume(Volume(anatomy.lesion, grid), 2).data, 1 + 0.06 * draw_texture(rng, grid, 8)
        protein = rng.random() ** 2  # keeps the cavity's contents from being suppressed on FLAIR
        images = {}
        for name, before in anatomy.images.items():
            edema, csf = float(np.median(before[anatomy.lesion])), anatomy.csf_levels[name]
            image = before + resolved * lesion * tissue * (1 - smooth_volume(Volume(before, grid), 2).data)
            image += gliosis * (edema - image)
            image += rim * ({"t1ce": rng.uniform(0.9, 2), "flair": 1.1 * edema}.get(name, edema) - image)
            contents = csf + protein * {"flair": 1.2, "t2": 0}.get(name, 0.25)
            images[name] = image + cavity * (contents * debris - image)
        return images, (cavity + gliosis + rim + (1 - resolved) * lesion > 0.4) & (anatomy.depth > 0)

    def draw_velocities(self, grid: Grid, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Velocities toward each session, in voxels of `grid`, which is isotropic with the anatomy's axes.

        Before surgery the tumor has expanded further. After it the cavity collapses, edema resolves, the ventricles
        dilate, mostly on the tumor's side, and the cortex sinks under `entry`.
        """
        anatomy, step = self.anatomy, grid.spacing[0]
        lesion, cavity, ventricles, depth = (
            smooth_volume(Volume(part, anatomy.grid), step / 2, grid).data
            for part in (anatomy.lesion, (self.distance < 0) & (anatomy.depth > 0), anatomy.ventricles, anatomy.depth)
        )
        center, entry = (apply_affine(grid.inverse @ anatomy.grid.affine, index) for index in (self.center, self.entry))
        damping = 1 - rng.uniform(0.3, 0.8) * (1 - depth / _SKULL_DAMPING_MM).clip(0, 1)
        mobility = damping * np.exp(0.2 * draw_texture(rng, grid, 30))

        def draw_flow(log_volume_change: np.ndarray) -> np.ndarray:
            source = log_volume_change * np.exp(0.3 * draw_texture(rng, grid, 20))
            return mobility * solve_potential_flow(source, rng.uniform(60, 150) / step)

        proximity = np.exp(-((compute_distances(center, grid) / 40) ** 2))
        dilation = rng.uniform(0.3, 1) * ventricles * (0.4 + proximity)
        after = draw_flow(dilation - rng.uniform(0.5, 1.4) * cavity - rng.uniform(0, 0.3) * lesion)
        direction = (center - entry) / (np.linalg.norm(center - entry) + 1e-6) + rng.normal(0, 0.5, 3)
        sag = rng.uniform(1, 4) / step * np.exp(-((compute_distances(entry, grid) / rng.uniform(35, 60)) ** 2))
        return draw_flow(rng.uniform(0.1, 0.6) * lesion), after + np.multiply.outer(direction, sag)
