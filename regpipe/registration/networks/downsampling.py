"""Resampling an image stack to a pairwise network's voxel size."""

import numpy as np

from regpipe.core.filters import build_resizing_matrices
from regpipe.core.kernels import cpu
from regpipe.data.architecture import Architecture
from regpipe.data.stack import ImageStack


class DownsampledStack(ImageStack):
    """A stack at the network's spacing, whose secondary images are skull-stripped and contain no NaN."""


def downsample_stack(stack: ImageStack, architecture: Architecture) -> DownsampledStack:
    if isinstance(stack, DownsampledStack):
        return stack
    grid = stack.grid.with_spacing(architecture.spacing)
    matrices = build_resizing_matrices(stack.grid, grid)

    def resize(volumes: np.ndarray) -> np.ndarray:
        return volumes if grid.matches(stack.grid) else cpu.apply_separable(volumes, matrices)

    secondary_images = {
        name: {index: resize(np.nan_to_num(image) * stack.brain_masks[index]) for index, image in images.items()}
        for name, images in stack.secondary_images.items()
        if name in architecture.contrasts
    }
    masks = (resize(stack.brain_masks) > 0.5, resize(stack.tumor_masks) > 0.5)
    return DownsampledStack(grid, resize(stack.images), *masks, secondary_images=secondary_images)
