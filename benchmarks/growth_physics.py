"""Biomechanical models of mass effect. Each gives a velocity field on `CONTROL_GRID`, of arbitrary magnitude."""

from collections.abc import Callable
from functools import partial
from itertools import product

import case_model
import numpy as np
from growth_anatomy import CONTROL_GRID, GRID, Anatomy, draw_smooth_noise
from scipy import ndimage, sparse
from scipy.sparse.linalg import cg

_ELEMENT_MM = 4
_EDEMA_LENGTH_MM = 8
_SKULL_DAMPING_MM = 12


def solve_elastic_velocity(
    anatomy: Anatomy, poisson: float = 0.45, has_gap: bool = False, edema_ratio: float = 0
) -> np.ndarray:
    """Linear elasticity by trilinear finite elements, on `CONTROL_GRID`.

    The tumor swells unevenly. Tissue is compressible, CSF is 30 times softer, and the skull is fixed: at the brain's
    surface, or with `has_gap` about 4 mm of CSF away from it. Tissue at the tumor's edge swells by `edema_ratio` times
    as much as the tumor, which decays with distance.
    """
    brain, tumor = anatomy.brain, anatomy.tumor
    shape = tuple(size // _ELEMENT_MM for size in GRID.shape)

    def compute_fractions(mask: np.ndarray) -> np.ndarray:
        return mask.reshape([n for size in shape for n in (size, _ELEMENT_MM)]).mean(axis=(1, 3, 5))

    free = (ndimage.binary_dilation if has_gap else ndimage.binary_erosion)(brain, iterations=2)[
        (slice(None, None, _ELEMENT_MM),) * 3
    ]
    solid = compute_fractions(brain & ~anatomy.csf).ravel()
    young, ratio = 30 ** (solid - 1), poisson * solid
    shear, lame = young / (2 + 2 * ratio), young * ratio / ((1 + ratio) * (1 - 2 * ratio))
    edema = edema_ratio * np.exp(-anatomy.tumor_distance_mm / _EDEMA_LENGTH_MM) * (brain & ~anatomy.csf)
    unevenness = np.exp(0.5 * draw_smooth_noise(np.random.default_rng(0), 10))
    expansion = compute_fractions(np.where(tumor, unevenness, edema)).ravel()

    def build_derivatives(position: tuple[float, ...]) -> list[sparse.csr_array]:
        """From the free nodes' values to their derivatives at one point of every element."""
        matrices = []
        for axis in range(3):
            weights = [(-1.0, 1.0) if other == axis else (1 - t, t) for other, t in enumerate(position)]
            a, b, c = (sparse.diags_array(w, offsets=(0, 1), shape=(n, n)) for w, n in zip(weights, shape, strict=True))
            matrices.append(sparse.kron(sparse.kron(a, b), c, "csc")[:, free.ravel()])
        return matrices

    divergence = sparse.hstack(build_derivatives((0.5,) * 3))  # at the center alone, or stiff elements would lock
    stiffness = divergence.T @ sparse.diags_array(lame) @ divergence
    for point in product(0.5 + np.array([-1, 1]) / 12**0.5, repeat=3):
        d = build_derivatives(point)
        pairs = [[a.T @ sparse.diags_array(shear / 8) @ b for a in d] for b in d]
        stiffness += sparse.block_array(pairs) + sparse.block_diag([sum(pairs[i][i] for i in range(3))] * 3)
    load = divergence.T @ ((3 * lame + 2 * shear) * expansion)
    displacements = np.zeros((3, *shape), np.float32)
    solution, status = cg(stiffness.tocsr(), load, rtol=1e-4, M=sparse.diags_array(1 / stiffness.diagonal()))
    assert not status
    displacements[:, free] = solution.reshape(3, -1)
    positions = (CONTROL_GRID.get_points() + 0.5) / _ELEMENT_MM
    return np.stack(
        [ndimage.gaussian_filter(ndimage.map_coordinates(m, positions, order=1), 0.7) for m in displacements]
    )


def compute_radial_velocity(anatomy: Anatomy, decay_mm: float | None) -> np.ndarray:
    """Away from the tumor's centroid, in tissue that dilates near the tumor and contracts farther from it.

    The speed decays exponentially over `decay_mm` outside the tumor or, if that is None, like a Gaussian's gradient.
    """
    tumor, distance_mm, depth_mm = (
        data[case_model.VELOCITY_GRID] for data in (anatomy.tumor, anatomy.tumor_distance_mm, anatomy.depth_mm)
    )
    points = CONTROL_GRID.get_points()
    offsets = points - points[:, tumor].mean(axis=1).reshape(3, 1, 1, 1)
    offsets /= np.percentile(np.linalg.norm(offsets[:, tumor], axis=0), 75)
    radii = np.linalg.norm(offsets, axis=0)
    decay = np.exp(-distance_mm / decay_mm) / radii.clip(1) if decay_mm else np.exp(-(radii**2) / 2)
    velocity = offsets * decay * np.sin(np.pi / 2 * (depth_mm / _SKULL_DAMPING_MM).clip(0, 1))
    return ndimage.gaussian_filter(velocity, 1.5, axes=(1, 2, 3)).astype(np.float32)


PHYSICS: dict[str, Callable[[Anatomy], np.ndarray]] = {
    "potential flow": lambda a: case_model.compute_mass_effect_velocity(a.image, a.brain, a.tumor),
    "elastic": solve_elastic_velocity,
    "elastic, compressible": partial(solve_elastic_velocity, poisson=0.3),
    "elastic, room in the skull": partial(solve_elastic_velocity, has_gap=True),
    "elastic, edema": partial(solve_elastic_velocity, edema_ratio=0.25),
    "radial, 18 mm decay": partial(compute_radial_velocity, decay_mm=18),
    "infiltration alone": lambda _: np.zeros((3, *CONTROL_GRID.shape), np.float32),
    "radial, Gaussian": partial(compute_radial_velocity, decay_mm=None),
    "radial, 40 mm decay": partial(compute_radial_velocity, decay_mm=40),
}
