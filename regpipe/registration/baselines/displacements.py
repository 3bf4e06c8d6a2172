"""Dense displacement fields as (3, *shape) float32 arrays, in voxels along the array's axes."""

from collections.abc import Sequence

import numpy as np

from regpipe.core.displacement import Deformation, DisplacementField
from regpipe.core.grid import Grid
from regpipe.core.inversion import invert_displacements
from regpipe.core.kernels import cpu
from regpipe.errors import ToolError


def warp_channels(channels: np.ndarray, displacements: np.ndarray) -> np.ndarray:
    """Sample a (channels, *shape) array at the displaced voxels."""
    return cpu.sample_points(channels, np.indices(displacements.shape[1:], np.float32) + displacements)


def center_displacements(fields: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Compose each field with the inverse of their mean. The results sum to zero and give the same correspondences."""
    inverse_mean = _invert_finite(sum(fields[1:], fields[0]) / len(fields))
    return [inverse_mean + warp_channels(field, inverse_mean) for field in fields]


def build_deformation(displacements: np.ndarray, grid: Grid) -> Deformation:
    forward = DisplacementField.from_voxel_displacements(displacements, grid)
    return Deformation(forward, DisplacementField.from_voxel_displacements(_invert_finite(displacements), grid))


def _invert_finite(displacements: np.ndarray) -> np.ndarray:
    if not np.isfinite(displacements).all():
        raise ToolError("the registration tool exited with status 0, but its field contains NaN or infinity")
    return invert_displacements(displacements)
