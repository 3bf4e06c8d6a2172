"""The volume tweening network: a cascade of encoder-decoders whose flows are composed."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from regpipe.registration.networks.layers import build_block, build_field_head, crop_like
from regpipe.registration.networks.pairwise.flow import warp_volumes
from regpipe.registration.networks.pairwise.network import PairwiseNetwork, count_input_channels, stack_input_channels

_WIDTHS = {"paper": (16, 32, 64, 128, 256, 512), "small": (16, 32, 32, 64), "tiny": (16, 16, 16)}
_CASCADE_COUNT = 3
_LEAKY_SLOPE = 0.1
_SINGLE_CONVOLUTION_LEVELS = 2  # deeper levels have a second convolution
_GAIN_MM = 20


def _build_upsampling(in_channels: int, out_channels: int) -> nn.ConvTranspose3d:
    return nn.ConvTranspose3d(in_channels, out_channels, 4, stride=2, padding=1)


class _DecoderBlock(nn.Module):
    """Upsamples the features by 2, and a coarse flow predicted from them."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.features = nn.Sequential(_build_upsampling(in_channels, out_channels), nn.LeakyReLU(_LEAKY_SLOPE, True))
        self.guess = nn.Sequential(build_field_head(in_channels), _build_upsampling(3, 3))

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        return torch.cat([skip, *(crop_like(branch(features), skip) for branch in (self.features, self.guess))], dim=1)


class _Cascade(nn.Module):
    def __init__(self, in_channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.down = nn.ModuleList()
        for level, (narrow, wide) in enumerate(pairwise((in_channels, *widths))):
            self.down.append(build_block(narrow, wide, stride=2, slope=_LEAKY_SLOPE))
            if level >= _SINGLE_CONVOLUTION_LEVELS:
                self.down[-1].extend(build_block(wide, wide, slope=_LEAKY_SLOPE))
        joined_widths = [widths[-1], *(2 * width + 3 for width in widths[-2::-1])]
        self.up = nn.ModuleList(_DecoderBlock(*pair) for pair in zip(joined_widths, widths[-2::-1], strict=False))
        self.head = _build_upsampling(joined_widths[-1], 3)
        nn.init.normal_(self.head.weight, std=1e-5)
        nn.init.zeros_(self.head.bias)

    def forward(self, volumes: Tensor) -> Tensor:
        skips = [volumes]
        for layer in self.down:
            skips.append(layer(skips[-1]))
        features = skips.pop()
        for layer in self.up:
            features = layer(features, skips.pop())
        return crop_like(self.head(features), volumes)


class VolumeTweening(PairwiseNetwork):
    def build_stage(self) -> nn.Module:
        in_channels = count_input_channels(len(self.architecture.contrasts))
        return nn.ModuleList(_Cascade(in_channels, _WIDTHS[self.architecture.size]) for _ in range(_CASCADE_COUNT))

    def predict_flow(self, layers: nn.Module, moving: Tensor, fixed: Tensor, tumor: Tensor) -> Tensor:
        def predict_update(cascade: nn.Module, image: Tensor) -> Tensor:
            output = self.run_layers(cascade, stack_input_channels(image, fixed, tumor), len(cascade.down))[0]
            return output * (_GAIN_MM / self.architecture.spacing / _CASCADE_COUNT)

        flow = predict_update(layers[0], moving)
        for cascade in layers[1:]:
            update = predict_update(cascade, warp_volumes(moving, flow))
            flow = update + warp_volumes(flow, update)
        return flow
