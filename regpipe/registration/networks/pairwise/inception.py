"""The Inception module that fuses a session's contrasts into one image."""

import torch
from torch import Tensor, nn

from regpipe.registration.networks.layers import build_block, build_convolution, run_checkpointed

_BRANCH_WIDTHS = (2, 4, 1, 1)
"""The channels of the four branches, in the proportions of GoogLeNet's first block."""


class _InceptionBlock(nn.Module):
    """Parallel kernels of size 1, 3 and 5, and pooling. A channel reduction precedes the larger kernels."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        width_1, width_3, width_5, width_pooled = _BRANCH_WIDTHS
        self.branches = nn.ModuleList(
            [
                build_block(in_channels, width_1, 1),
                nn.Sequential(build_block(in_channels, width_3 // 2, 1), build_block(width_3 // 2, width_3, 3)),
                nn.Sequential(build_block(in_channels, width_5, 1), build_block(width_5, width_5, 5)),
                nn.Sequential(nn.MaxPool3d(3, stride=1, padding=1), build_block(in_channels, width_pooled, 1)),
            ]
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([branch(features) for branch in self.branches], dim=1)


class Inception(nn.Module):
    """Maps (1, contrasts, *shape) to (1, 1, *shape): a block per contrast, a joint block, and a weighted sum."""

    def __init__(self, contrast_count: int) -> None:
        super().__init__()
        self.apart = nn.ModuleList(_InceptionBlock(1) for _ in range(contrast_count))
        width = sum(_BRANCH_WIDTHS)
        self.together = nn.Sequential(_InceptionBlock(contrast_count * width), build_convolution(width, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return run_checkpointed(self._fuse_contrasts, images)

    def _fuse_contrasts(self, images: Tensor) -> Tensor:
        pairs = zip(self.apart, images.split(1, dim=1), strict=True)
        return self.together(torch.cat([block(image) for block, image in pairs], dim=1))
