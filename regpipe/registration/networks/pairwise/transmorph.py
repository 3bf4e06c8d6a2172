"""Inception-TransMorph: fused contrasts, a Swin encoder and a convolutional decoder."""

from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from regpipe.core.grid import Shape
from regpipe.data.architecture import Architecture
from regpipe.registration.networks.layers import build_block, build_field_head, crop_like, run_checkpointed
from regpipe.registration.networks.pairwise.inception import Inception
from regpipe.registration.networks.pairwise.network import PairwiseNetwork, count_input_channels, stack_input_channels
from regpipe.registration.networks.pairwise.swin import SwinEncoder


class _Hyperparameters(NamedTuple):
    width: int
    depths: tuple[int, ...]
    heads: tuple[int, ...]
    window: Shape
    max_drop_rate: float
    last_width: int


_SIZES = {
    "paper": _Hyperparameters(96, (2, 2, 4, 2), (4, 4, 8, 8), (5, 6, 7), 0.3, 16),
    "small": _Hyperparameters(48, (2, 2, 4, 2), (4, 4, 4, 4), (5, 6, 7), 0.3, 16),
    "tiny": _Hyperparameters(16, (2, 2), (2, 2), (4, 4, 4), 0, 8),
}


class _DecoderBlock(nn.Module):
    """Upsamples by 2, concatenates the skip connection, and convolves twice."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(build_block(n, out_channels) for n in (in_channels + out_channels, out_channels)))

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        upsampled = functional.interpolate(features, scale_factor=2, mode="trilinear")
        return self.layers(torch.cat([crop_like(upsampled, skip), skip], dim=1))


class _TransMorphStage(nn.Module):
    """Takes the moving scan's contrasts, the fixed scan's and the tumor, as channels."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        size, self.contrast_count = _SIZES[architecture.size], len(architecture.contrasts)
        # Equal initial weights make the difference of the two fused images meaningful from the first step.
        self.fuse_moving = Inception(self.contrast_count) if architecture.inception else nn.Identity()
        self.fuse_fixed = deepcopy(self.fuse_moving)
        in_channels = count_input_channels(1 if architecture.inception else self.contrast_count)
        self.encoder = SwinEncoder(in_channels, size.width, size.depths, size.heads, size.window, size.max_drop_rate)
        widths = [size.last_width, size.width // 2, *(size.width * 2**stage for stage in range(len(size.depths)))]
        self.at_full, self.at_half = (build_block(in_channels, width) for width in widths[:2])
        self.up = nn.ModuleList(map(_DecoderBlock, widths[:0:-1], widths[-2::-1]))
        self.head = build_field_head(size.last_width)

    def forward(self, channels: Tensor) -> Tensor:
        moving, fixed, tumor = channels.split(self.contrast_count, dim=1)
        volumes = stack_input_channels(self.fuse_moving(moving)[0], self.fuse_fixed(fixed)[0], tumor[0])
        volumes = volumes.contiguous(memory_format=torch.channels_last_3d)
        downsampled = functional.avg_pool3d(volumes.float(), 2, ceil_mode=True)
        skips = [self.at_full(volumes), self.at_half(downsampled), *self.encoder(volumes)]
        features = skips.pop()
        for layer in self.up:
            features = run_checkpointed(layer, features, skips.pop())
        return self.head(features)


class InceptionTransMorph(PairwiseNetwork):
    def build_stage(self) -> nn.Module:
        return _TransMorphStage(self.architecture)

    def predict_flow(self, layers: nn.Module, moving: Tensor, fixed: Tensor, tumor: Tensor) -> Tensor:
        # The deepest features are only upsampled, so the deepest convolution is one level above them.
        return self.run_layers(layers, torch.cat([moving, fixed, tumor])[None], len(layers.up) - 1)[0]
