"""A 3D Swin encoder that returns its features before each patch merging. Tokens are (*shape, channels)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from regpipe.core.grid import Shape
from regpipe.registration.networks.layers import run_checkpointed

_PATCH_SIZE = 4
_MLP_RATIO = 4
_MASKED_LOGIT = -100.0


class WindowAttention(nn.Module):
    """Windowed self-attention with a learned relative position bias."""

    def __init__(self, width: int, heads: int, window: Shape, shifted: bool) -> None:
        super().__init__()
        self.heads, self.window, self.shifted = heads, window, shifted
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        offset_count = math.prod(2 * w - 1 for w in window)
        self.offset_bias = nn.Parameter(nn.init.trunc_normal_(torch.empty(heads, offset_count), std=0.02))

    def forward(self, tokens: Tensor) -> Tensor:
        shape = tokens.shape[:3]
        window = tuple(map(min, self.window, shape))
        shift = [w // 2 if self.shifted and size > w else 0 for w, size in zip(window, shape, strict=True)]
        padded = _pad_tokens(tokens, window).roll([-s for s in shift], (0, 1, 2))
        query, key, value = (
            self.qkv(_partition_windows(padded, window)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        bias = self._gather_bias(window)[None]
        if any(shift):
            bias = bias + _MASKED_LOGIT * _build_shift_mask(padded, window, shift)[:, None]
        attended = functional.scaled_dot_product_attention(query, key, value, bias.to(query.dtype))
        windows = self.out(attended.transpose(1, 2).flatten(2))
        return _merge_windows(windows, window, padded.shape[:3]).roll(shift, (0, 1, 2))[tuple(map(slice, shape))]

    def _gather_bias(self, window: Shape) -> Tensor:
        """(heads, tokens, tokens)."""
        positions = torch.cartesian_prod(*(torch.arange(w, device=self.offset_bias.device) for w in window)).T
        a, b, c = (axis[:, None] - axis + w - 1 for axis, w in zip(positions, self.window, strict=True))
        rows = (a * (2 * self.window[1] - 1) + b) * (2 * self.window[2] - 1) + c
        return self.offset_bias.index_select(1, rows.flatten()).unflatten(1, rows.shape)


def _pad_tokens(tokens: Tensor, multiple: Shape) -> Tensor:
    a, b, c = (-size % side for size, side in zip(tokens.shape, multiple, strict=False))
    return functional.pad(tokens, (0, 0, 0, c, 0, b, 0, a))


def _partition_windows(tokens: Tensor, window: Shape) -> Tensor:
    """(windows, tokens in each, channels)."""
    split_shape = [n for size, w in zip(tokens.shape, window, strict=False) for n in (size // w, w)]
    return tokens.reshape(*split_shape, -1).permute(0, 2, 4, 1, 3, 5, 6).flatten(3, 5).flatten(0, 2)


def _merge_windows(windows: Tensor, window: Shape, shape: Shape) -> Tensor:
    window_counts = [size // w for size, w in zip(shape, window, strict=True)]
    return windows.reshape(*window_counts, *window, -1).permute(0, 3, 1, 4, 2, 5, 6).reshape(*shape, -1)


def _build_shift_mask(tokens: Tensor, window: Shape, shift: Sequence[int]) -> Tensor:
    """(windows, tokens, tokens): True for pairs that share a window only through the cyclic shift."""
    a, b, c = (torch.arange(n, device=tokens.device) >= n - s for n, s in zip(tokens.shape, shift, strict=False))
    regions = _partition_windows((4 * a[:, None, None] + 2 * b[:, None] + c)[..., None], window)
    return regions != regions.transpose(1, 2)


class _SwinBlock(nn.Module):
    """Uses stochastic depth: in training, each branch is dropped with probability `drop_rate`."""

    def __init__(self, width: int, heads: int, window: Shape, shifted: bool, drop_rate: float) -> None:
        super().__init__()
        hidden, self.drop_rate = _MLP_RATIO * width, drop_rate
        self.attend = nn.Sequential(nn.LayerNorm(width), WindowAttention(width, heads, window, shifted))
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, tokens: Tensor) -> Tensor:
        for branch in (self.attend, self.mix):
            scale = functional.dropout(tokens.new_ones(()), self.drop_rate, self.training)
            tokens = tokens + scale * run_checkpointed(branch, tokens)
        return tokens


class _PatchMerging(nn.Module):
    """Halves the token count along each axis, and doubles the width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.reduce = nn.Sequential(nn.LayerNorm(8 * width), nn.Linear(8 * width, 2 * width, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        padded = _pad_tokens(tokens, (2, 2, 2))
        return self.reduce(_partition_windows(padded, (2, 2, 2)).reshape(*(size // 2 for size in padded.shape[:3]), -1))


class SwinEncoder(nn.Module):
    """Maps (1, channels, *shape) to features per stage: `width` channels at 1/4 size, twice that at 1/8, etc."""

    def __init__(
        self, channels: int, width: int, depths: Sequence[int], heads: Sequence[int], window: Shape, max_drop: float
    ) -> None:
        super().__init__()
        self.embed = nn.Linear(channels * _PATCH_SIZE**3, width)
        self.stages, self.norms = nn.ModuleList(), nn.ModuleList()
        drop_rates = iter(torch.linspace(0, max_drop, sum(depths)).tolist())
        for stage, (depth, head_count) in enumerate(zip(depths, heads, strict=True)):
            dim = width * 2**stage
            blocks = (_SwinBlock(dim, head_count, window, index % 2 == 1, next(drop_rates)) for index in range(depth))
            self.stages.append(nn.Sequential(_PatchMerging(dim // 2) if stage else nn.LayerNorm(dim), *blocks))
            self.norms.append(nn.LayerNorm(dim))

    def forward(self, volumes: Tensor) -> list[Tensor]:
        voxels = _pad_tokens(volumes[0].movedim(0, -1), (_PATCH_SIZE,) * 3)
        shape = [size // _PATCH_SIZE for size in voxels.shape[:3]]
        patches = _partition_windows(voxels, (_PATCH_SIZE,) * 3).reshape(*shape, -1)
        tokens, feature_maps = self.embed(patches), []
        for stage, norm in zip(self.stages, self.norms, strict=True):
            tokens = stage(tokens)
            feature_maps.append(norm(tokens)[None].movedim(-1, 1))
        return feature_maps
