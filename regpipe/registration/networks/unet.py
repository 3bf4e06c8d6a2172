"""The thesis's U-Nets, which take a fixed number of scans as channels."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from regpipe.core.velocity import VelocityFields
from regpipe.data.architecture import Architecture
from regpipe.data.stack import ImageStack
from regpipe.registration.networks.groupwise import GroupwiseNetwork
from regpipe.registration.networks.layers import (
    LEAKY_SLOPE,
    build_convolution,
    build_field_head,
    convolve_padded,
    pad_channels,
    resize_volumes,
    upsample_separably,
    warp_to_mean,
)

_FULL_WIDTHS = (10, 20, 40, 80, 160)
_COARSE_WIDTHS = (40, 80, 160)
_COARSE_FACTOR = 4
_VOXELS_PER_CONTROL_POINT = 2  # integrating at half size takes an eighth of the memory


class _UNetStage(nn.Module):
    """One convolution per level in the encoder, and one in the decoder."""

    def __init__(self, scan_count: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.down = nn.ModuleList(build_convolution(*pair) for pair in pairwise((scan_count, *widths)))
        self.up = nn.ModuleList(build_convolution(wide + narrow, narrow) for wide, narrow in pairwise(widths[::-1]))
        self.head = build_field_head(widths[0], 3 * scan_count)

    def forward(self, features: Tensor) -> Tensor:
        return self.compute_velocities(features, use_cuda_layout=features.is_cuda)

    def compute_velocities(self, features: Tensor, use_cuda_layout: bool) -> Tensor:
        """Map (1, scans, a, b, c) images to (1, 3 * scans, a, b, c) velocities.

        `use_cuda_layout` computes the same function with zero-padded channels and separable upsampling.
        """

        def apply_layer(layer: nn.Conv3d, volumes: Tensor, *input_widths: int) -> Tensor:
            if use_cuda_layout:
                return convolve_padded(layer, volumes, input_widths or [layer.in_channels])
            return layer(volumes)

        upsample = upsample_separably if use_cuda_layout else partial(functional.interpolate, mode="trilinear")
        features = pad_channels(features) if use_cuda_layout else features
        skips: list[Tensor] = []
        for layer in self.down:
            features = functional.max_pool3d(features, 2, ceil_mode=True) if skips else features
            features = functional.leaky_relu(apply_layer(layer, features), LEAKY_SLOPE)
            skips.append(features)
        for layer, skip in zip(self.up, skips[-2::-1], strict=True):
            features = torch.cat([upsample(features, skip.shape[2:]), skip], dim=1)
            features = apply_layer(layer, features, layer.in_channels - layer.out_channels, layer.out_channels)
            features = functional.leaky_relu(features, LEAKY_SLOPE)
        return apply_layer(self.head, features)[:, : self.head.out_channels]


class UNet(GroupwiseNetwork):
    """Each stage takes the scans as warped by the earlier stages, and their velocities are summed."""

    supports_cuda_graph = True
    shrink_factors: tuple[int, ...] = (1,)
    widths: tuple[Sequence[int], ...] = (_FULL_WIDTHS,)

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        assert architecture.scans
        self.stages = nn.ModuleList(_UNetStage(architecture.scans, widths) for widths in self.widths)

    def get_spacing(self, stage: int) -> int:
        return self.architecture.spacing * self.shrink_factors[stage]

    def forward(self, stack: ImageStack, stage: int = -1) -> list[VelocityFields]:
        backend, images, velocities = self.backend, self.backend.to_device(stack.images), None
        for index in range(stage % len(self.stages) + 1):
            grid = stack.grid.with_spacing(self.get_spacing(index))
            control_grid = grid.with_spacing(_VOXELS_PER_CONTROL_POINT * grid.spacing)
            inputs = resize_volumes(images, stack.grid, grid, backend)
            if velocities:
                inputs = warp_to_mean(inputs[:, None], grid, velocities)[:, 0]
            layers = self.stages[index]
            dense = self.run_layers(layers, inputs[None], len(layers.up)).reshape(len(inputs), 3, *grid.shape)
            update = VelocityFields(dense, grid, backend).resample(control_grid)
            previous = velocities.resample(control_grid).values if velocities else torch.zeros_like(update.values)
            velocities = VelocityFields(previous, control_grid, backend).add_update(update.values)
        assert velocities
        return [velocities]


class TwoStageUNet(UNet):
    shrink_factors = (_COARSE_FACTOR, 1)
    widths = (_COARSE_WIDTHS, _FULL_WIDTHS)
