"""The base class of the networks that register a moving scan to a fixed one."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from regpipe.core.displacement import Deformation, DisplacementField
from regpipe.core.kernels.backend import Backend
from regpipe.core.velocity import VelocityFields
from regpipe.data.architecture import Architecture
from regpipe.data.stack import ImageStack
from regpipe.registration.networks.network import Network
from regpipe.registration.networks.pairwise.flow import warp_volumes
from regpipe.registration.networks.pairwise.halfway import split_displacement
from regpipe.registration.networks.pairwise.pair import Pair
from regpipe.registration.networks.pairwise.tumor_volume import estimate_tumor_mask

_FIELD_SPACING_RANGE_MM = (2, 3)
_VELOCITY_SPACING_MM = 4


class PairwiseNetwork(Network):
    """Has one stage, or two for volume preservation, of which the first only estimates the tumor."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.stages = nn.ModuleList(self.build_stage() for _ in range(2 if architecture.preserves_tumor_volume else 1))

    @abstractmethod
    def build_stage(self) -> nn.Module:
        """The layers of one stage, with random weights."""

    @abstractmethod
    def predict_flow(self, layers: nn.Module, moving: Tensor, fixed: Tensor, tumor: Tensor) -> Tensor:
        """The flow that warps `moving` onto `fixed`. `tumor` is (1, *shape), and zero in the first stage."""

    def initialize_stage(self, stage: int) -> None:
        self.stages[stage].load_state_dict(self.stages[stage - 1].state_dict())

    def forward(self, pair: Pair, stage: int = -1) -> tuple[Tensor, Tensor]:
        """Return the flow of `stage`, and the soft mask of the tumor that it preserves, in fixed space."""
        no_tumor = torch.zeros_like(pair.fixed[:1])
        if self.stages[stage] is self.stages[0]:
            return self.predict_flow(self.stages[0], pair.moving, pair.fixed, no_tumor), no_tumor[0]
        assert self.architecture.soft_mask
        with torch.no_grad():  # either scan's tumor may be the larger one
            in_fixed, in_moving = (
                estimate_tumor_mask(direction, self(direction, 0)[0], self.architecture.soft_mask)
                for direction in (pair, pair.swap_scans())
            )
        flow = self.predict_flow(self.stages[1], pair.moving, pair.fixed, torch.maximum(in_fixed, in_moving)[None])
        return flow, torch.maximum(in_fixed, warp_volumes(in_moving[None], flow.detach())[0])

    def predict_deformations(self, stack: ImageStack, backend: Backend) -> list[Deformation]:
        grid = stack.grid.with_spacing(np.clip(self.architecture.spacing, *_FIELD_SPACING_RANGE_MM))
        return split_displacement(self._predict_field(stack), grid)

    def predict_velocities(self, stack: ImageStack, backend: Backend) -> VelocityFields:
        """Opposite displacements from the midpoint space equal the velocities to second order."""
        grid = stack.grid.with_spacing(_VELOCITY_SPACING_MM)
        deformations = split_displacement(self._predict_field(stack), grid)
        displacements = [deformation.forward.to_voxel_displacements() for deformation in deformations]
        return VelocityFields(backend.to_device(np.stack(displacements)), grid, backend)

    def _predict_field(self, stack: ImageStack) -> DisplacementField:
        pair = Pair.from_stack(stack, self.architecture, self.backend)
        return DisplacementField.from_voxel_displacements(self(pair)[0].numpy(force=True), pair.grid)


def stack_input_channels(moving: Tensor, fixed: Tensor, tumor: Tensor) -> Tensor:
    """A batch of one: the mean, the difference and the tumor. These train faster than the two images."""
    return torch.cat([(fixed + moving) / 2, 2 * (fixed - moving), tumor])[None]


def count_input_channels(contrast_count: int) -> int:
    return 2 * contrast_count + 1
