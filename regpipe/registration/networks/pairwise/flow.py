"""Flows: (3, *shape) tensors of voxel displacements along the array axes, from fixed to moving space."""

import torch
from torch import Tensor

from regpipe.core.displacement import compute_determinant
from regpipe.core.kernels import pytorch
from regpipe.core.kernels.backend import get_torch_backend


def warp_volumes(volumes: Tensor, flow: Tensor) -> Tensor:
    """Resample (channels, *shape) volumes through `flow`."""
    return pytorch.sample_points(volumes, _compute_positions(flow))


def compute_jacobian(flow: Tensor) -> Tensor:
    """The Jacobian determinant at each voxel: the volume in moving space over that in fixed space.

    Differences are one-sided: central ones ignore checkerboard patterns, which training would exploit.
    """
    positions = _compute_positions(flow)
    differences = [positions.diff(dim=axis) for axis in (1, 2, 3)]
    return compute_determinant(
        [
            torch.cat([difference, difference.narrow(axis, -1, 1)], dim=axis)
            for axis, difference in enumerate(differences, 1)
        ]
    )


def _compute_positions(flow: Tensor) -> Tensor:
    return get_torch_backend(flow.device.type).build_index_grid(flow.shape[1:]) + flow
