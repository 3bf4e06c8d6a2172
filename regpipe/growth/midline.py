"""The midsagittal plane."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from regpipe.core.affine import apply_affine
from regpipe.core.filters import smooth_volume
from regpipe.core.kernels import cpu
from regpipe.core.volume import Volume
from regpipe.growth.resampled_scan import ResampledScan

_SIGMA_MM = 3
_SAMPLE_COUNT = 1500
_SLOPES = np.tan(np.radians(np.arange(-36, 37, 12)))
_INITIAL_STEPS = np.array([0.1, 0.1, 2])  # two slopes, and an offset in mm
_REFINEMENT_COUNT = 5


@dataclass(frozen=True, eq=False)
class Plane:
    """In the mm of `ResampledScan.head_affine`. `normal` is a unit vector to the subject's right."""

    normal: np.ndarray
    offset: float

    def compute_distances(self, points: np.ndarray) -> np.ndarray:
        """Signed distances of (3, n) points, positive on the right."""
        return self.normal @ points - self.offset


def find_midline(scans: Sequence[ResampledScan]) -> Plane:
    """The brain's plane of symmetry, for a head that is rotated by up to about 40 degrees in the mean space.

    It depends mostly on the brain mask, and slightly on the dark fissure, because a tumor displaces deeper structures.
    """
    affine, grid = scans[0].head_affine, scans[0].grid
    weights = np.mean([s.brain * (1 + np.where(s.lesion, 0, s.image.clip(-3, 0)) / 6) for s in scans], axis=0)
    coarse = smooth_volume(Volume(weights, grid), _SIGMA_MM, grid.with_spacing(2 * grid.spacing))
    grid = coarse.grid.transform(affine)
    voxels = np.argwhere(coarse.data > 0.1)
    center = apply_affine(grid.affine, np.average(voxels, axis=0, weights=coarse.data[tuple(voxels.T)]))
    voxels = np.random.default_rng(0).permutation(voxels)[:_SAMPLE_COUNT].T
    points, values = apply_affine(grid.affine, voxels), coarse.data[tuple(voxels)]

    def build_plane(parameters: np.ndarray) -> Plane:
        normal = np.linalg.solve(affine[:3, :3].T, [1, *parameters[:2]])
        normal /= np.linalg.norm(normal)
        return Plane(normal, normal @ center + parameters[2])

    def compute_asymmetry(parameters: np.ndarray) -> float:
        mirror = build_plane(parameters)
        mirrored = points - 2 * np.outer(mirror.normal, mirror.compute_distances(points))
        return abs(cpu.sample_points(coarse.data[None], apply_affine(to_voxels, mirrored))[0] - values).mean()

    to_voxels = grid.inverse
    best = min(np.array(list(product(_SLOPES, _SLOPES, [0]))), key=compute_asymmetry)
    for refinement in range(_REFINEMENT_COUNT):
        steps = np.array(list(product((0, -1, 1), repeat=3))) * _INITIAL_STEPS / 2**refinement
        best = min(best + steps, key=compute_asymmetry)
    return build_plane(best)
