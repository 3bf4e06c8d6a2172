"""Estimating a tumor from the volume change that a first network predicts."""

import math
from collections.abc import Callable

from torch import Tensor

from regpipe.core.filters import build_box_matrices
from regpipe.core.kernels.backend import get_torch_backend
from regpipe.data.architecture import SoftMask
from regpipe.registration.networks.pairwise.flow import compute_jacobian, warp_volumes
from regpipe.registration.networks.pairwise.pair import Pair

MAX_VOLUME_RATIO = 3

SOFT_MASKS: dict[SoftMask, Callable[[Tensor], Tensor]] = {
    "sigmoid": lambda ratio: (5 * (ratio - 1.5)).sigmoid(),
    "sine": lambda ratio: 0.5 + 0.5 * (math.pi * (ratio.clamp(1, 2) - 1.5)).sin(),
    "hard-1": lambda ratio: (ratio > 1).float(),
    "hard-1.5": lambda ratio: (ratio > 1.5).float(),
    "hard-2": lambda ratio: (ratio > 2).float(),
}
"""Each maps the fixed-to-moving volume ratio to the tumor fraction of a voxel."""


def estimate_tumor_mask(pair: Pair, flow: Tensor, soft_mask: SoftMask) -> Tensor:
    """A soft mask of the fixed scan's tissue that is larger, relative to the brain, than its match under `flow`."""
    smooth = get_torch_backend(flow.device.type).build_filter(build_box_matrices(pair.grid.shape, 3))
    inside = pair.fixed_brain * (smooth(pair.fixed_brain) >= 0.5)
    ratio = 1 / compute_volume_ratio(pair, flow).abs().clamp(1 / MAX_VOLUME_RATIO, MAX_VOLUME_RATIO)
    return inside * SOFT_MASKS[soft_mask](smooth(ratio))


def compute_volume_ratio(pair: Pair, flow: Tensor) -> Tensor:
    """The Jacobian determinant, divided by that of the whole brain. Negative where `flow` folds."""
    return compute_jacobian(flow) * warp_volumes(pair.moving_brain[None], flow.detach()).sum() / pair.moving_brain.sum()
