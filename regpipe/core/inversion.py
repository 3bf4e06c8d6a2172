"""Inverting displacement fields. In a fold, which has no inverse, the preimage with the smallest residual is used."""

import numpy as np

from regpipe.core.displacement import DisplacementField
from regpipe.core.kernels import cpu
from regpipe.core.threads import parallel_map

_TOLERANCE_VOXELS = 1e-3
_MAX_ITERATIONS = 200
_CHUNK_SIZE = 50_000


def invert_field(field: DisplacementField) -> DisplacementField:
    return DisplacementField.from_voxel_displacements(invert_displacements(field.to_voxel_displacements()), field.grid)


def invert_displacements(displacements: np.ndarray) -> np.ndarray:
    """Invert (3, *shape) displacements in voxels along the array axes."""
    targets = np.indices(displacements.shape[1:], np.float32).reshape(3, -1)
    chunks = np.array_split(targets, targets.shape[1] // _CHUNK_SIZE + 1, axis=1)
    inverse = parallel_map(lambda chunk: _find_preimages(displacements, chunk) - chunk, chunks)
    return np.hstack(inverse).reshape(displacements.shape)


def _find_preimages(displacements: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Solve x + u(x) = `targets` for (3, n) indices x.

    Plain fixed-point iteration diverges where lengths double and stalls where they collapse, as around a tumor. Each
    point therefore has its own step size, which grows while its residual decreases and is halved otherwise.
    """
    preimages, pending = np.empty_like(targets), np.arange(targets.shape[1])
    points, step_sizes = targets, np.ones(len(pending), np.float32)
    residuals = cpu.sample_points(displacements, points)
    for iteration in range(_MAX_ITERATIONS):
        trials = points - step_sizes * residuals
        trial_residuals = trials + cpu.sample_points(displacements, trials) - targets
        squared_norms = (trial_residuals**2).sum(axis=0)
        has_improved = squared_norms <= (residuals**2).sum(axis=0)
        points, residuals = np.where(has_improved, trials, points), np.where(has_improved, trial_residuals, residuals)
        step_sizes *= np.where(has_improved, np.float32(1.25 if iteration > 3 else 1), np.float32(0.5))
        preimages[:, pending] = points
        is_active = (squared_norms > _TOLERANCE_VOXELS**2) & (step_sizes > 1e-3)
        pending, targets, points, residuals, step_sizes = (
            array.compress(is_active, axis=-1) for array in (pending, targets, points, residuals, step_sizes)
        )
        if not len(pending):
            break
    return preimages
