"""VoxelMorph: a U-Net that predicts a stationary velocity field."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from regpipe.core.filters import build_interpolation_matrices
from regpipe.core.grid import RAS_AFFINE, Grid
from regpipe.core.velocity import VelocityFields
from regpipe.registration.networks.layers import build_block, build_field_head, crop_like
from regpipe.registration.networks.pairwise.network import PairwiseNetwork, count_input_channels, stack_input_channels

_WIDTHS = {
    "paper": ((16, 32, 32, 32), (32, 32, 32, 32), (16, 16)),
    "small": ((16, 16, 32, 32), (32, 32, 16, 16), (16,)),
    "tiny": ((16, 16, 16), (16, 16, 8), (8,)),
}
"""Of the encoder, the decoder, and the full-size layers."""


class _VoxelMorphStage(nn.Module):
    def __init__(self, in_channels: int, down: Sequence[int], up: Sequence[int], last: Sequence[int]) -> None:
        super().__init__()
        self.down = nn.ModuleList(build_block(*pair, stride=2) for pair in pairwise((in_channels, *down)))
        skip_widths = (*down[-2::-1], in_channels)
        joined_widths = [down[-1], *(width + skip for width, skip in zip(up, skip_widths, strict=True))]
        self.up = nn.ModuleList(build_block(*pair) for pair in zip(joined_widths, up, strict=False))
        self.last = nn.Sequential(*(build_block(*pair) for pair in pairwise((joined_widths[-1], *last))))
        self.head = build_field_head(last[-1])

    def forward(self, volumes: Tensor) -> Tensor:
        skips = [volumes]
        for layer in self.down:
            skips.append(layer(skips[-1]))
        features = skips.pop()
        for layer, skip in zip(self.up, reversed(skips), strict=True):
            features = torch.cat([crop_like(functional.interpolate(layer(features), scale_factor=2), skip), skip], 1)
        return self.head(self.last(features))


class VoxelMorph(PairwiseNetwork):
    def build_stage(self) -> nn.Module:
        in_channels = count_input_channels(len(self.architecture.contrasts))
        return _VoxelMorphStage(in_channels, *_WIDTHS[self.architecture.size])

    def predict_flow(self, layers: nn.Module, moving: Tensor, fixed: Tensor, tumor: Tensor) -> Tensor:
        backend, voxel_grid = self.backend, Grid(tuple(fixed.shape[1:]), RAS_AFFINE)
        dense = self.run_layers(layers, stack_input_channels(moving, fixed, tumor), len(layers.down))
        velocity = VelocityFields(dense, voxel_grid, backend).resample(voxel_grid.with_spacing(2))
        displacements = velocity.integrate()[0] - backend.build_index_grid(velocity.grid.shape)
        return backend.build_filter(build_interpolation_matrices(velocity.grid, voxel_grid))(2 * displacements)
