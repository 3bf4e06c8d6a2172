"""Layers and tensor operations that the networks share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.backends import mkldnn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from regpipe.core.filters import build_interpolation_matrices, build_resizing_matrices
from regpipe.core.grid import Grid
from regpipe.core.kernels import pytorch
from regpipe.core.kernels.backend import Backend
from regpipe.core.velocity import VelocityFields

LEAKY_SLOPE = 0.2
_CHANNEL_MULTIPLE = 8
_MIN_CHECKPOINTED_SIZE = 2**22
_SMALL_ROW_COUNTS = range(2**11, 20481)


class _Convolution(nn.Conv3d):
    def forward(self, volumes: Tensor) -> Tensor:
        """Force oneDNN for one small float32 volume on the CPU: torch's fallback is five times slower."""
        skips_onednn = len(volumes) == 1 and self.kernel_size[0] == 3 and volumes[..., 0].numel() in _SMALL_ROW_COUNTS
        if skips_onednn and volumes.is_cpu and mkldnn.is_available() and not torch.is_autocast_enabled("cpu"):
            return super().forward(volumes.to_mkldnn()).to_dense()
        return super().forward(volumes)


def build_convolution(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Conv3d:
    layer = _Convolution(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2)
    nn.init.kaiming_normal_(layer.weight, LEAKY_SLOPE)
    nn.init.zeros_(layer.bias)
    return layer


def build_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, slope: float = LEAKY_SLOPE
) -> nn.Sequential:
    """A convolution and a leaky ReLU."""
    convolution = build_convolution(in_channels, out_channels, kernel_size, stride)
    return nn.Sequential(convolution, nn.LeakyReLU(slope, inplace=True))


def build_field_head(in_channels: int, out_channels: int = 3) -> nn.Conv3d:
    """An output layer with near-zero weights, so that training starts from the identity transform."""
    layer = build_convolution(in_channels, out_channels)
    nn.init.normal_(layer.weight, std=1e-5)
    return layer


def pad_channels(tensor: Tensor, axis: int = 1) -> Tensor:
    """Append zeros along `axis` up to a multiple of 8, which cuDNN's bfloat16 tensor-core kernels require."""
    padding = -tensor.shape[axis] % _CHANNEL_MULTIPLE
    return functional.pad(tensor, (0, 0) * (tensor.ndim - 1 - axis) + (0, padding)) if padding else tensor


def convolve_padded(layer: nn.Conv3d, volumes: Tensor, input_widths: Sequence[int]) -> Tensor:
    """Apply `layer` to concatenated inputs that `pad_channels` has padded from `input_widths`. So is the output."""
    weight = torch.cat([pad_channels(part) for part in layer.weight.split(list(input_widths), dim=1)], dim=1)
    weight = pad_channels(weight, axis=0).contiguous(memory_format=torch.channels_last_3d)
    volumes = volumes.contiguous(memory_format=torch.channels_last_3d)
    return functional.conv3d(volumes, weight, pad_channels(layer.bias, axis=0), layer.stride, layer.padding)


def upsample_separably(volumes: Tensor, shape: Sequence[int]) -> Tensor:
    """Interpolate channels-last (batch, channels, a, b, c) volumes trilinearly to `shape`, by matrix products.

    On CUDA, the gradient of `functional.interpolate` takes eight atomic additions per output value.
    """
    volumes = volumes.movedim(1, -1)
    for axis in (3, 2, 1):
        identity = torch.eye(volumes.shape[axis], device=volumes.device)
        matrix = functional.interpolate(identity[None], shape[axis - 1], mode="linear")[0].T.contiguous()
        volumes = (matrix @ volumes.flatten(axis + 1)).unflatten(-1, volumes.shape[axis + 1 :])
    return volumes.movedim(-1, 1)


def crop_like(volumes: Tensor, reference: Tensor) -> Tensor:
    """Crop to the spatial shape of `reference`: halving and doubling an odd size adds a voxel."""
    return volumes[(..., *map(slice, reference.shape[-3:]))]


def run_checkpointed(layers: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Return `layers(*inputs)`, with gradient checkpointing on large inputs to save memory."""
    if torch.is_grad_enabled() and max(tensor.numel() for tensor in inputs) > _MIN_CHECKPOINTED_SIZE:
        return checkpoint(layers, *inputs, use_reentrant=False)
    return layers(*inputs)


def resize_volumes(volumes: Tensor, source: Grid, target: Grid, backend: Backend) -> Tensor:
    """Resample (..., *source.shape) volumes to `target`, as float32."""
    if target.matches(source):
        return volumes.float()
    return backend.build_filter(build_resizing_matrices(source, target))(volumes)


def warp_to_mean(volumes: Tensor, grid: Grid, velocities: VelocityFields) -> Tensor:
    """Resample (scans, channels, *grid.shape) volumes into the mean space."""
    upsample = velocities.backend.build_filter(build_interpolation_matrices(velocities.grid, grid))
    scale = float(velocities.grid.spacing[0] / grid.spacing[0])
    pairs = zip(volumes, velocities.integrate(), strict=True)
    return torch.stack([pytorch.sample_points(channels, upsample(scale * positions)) for channels, positions in pairs])
