"""The input of a pairwise network."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from regpipe.core.filters import build_gaussian_matrices
from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import Backend
from regpipe.data.architecture import Architecture
from regpipe.data.stack import ImageStack
from regpipe.registration.networks.downsampling import downsample_stack

_QUANTILES = np.linspace(0.01, 0.99, 33)
_MAX_SAMPLE_COUNT = 50_000
_BIAS_SIGMA_MM = 12.0


@dataclass(frozen=True, eq=False)
class Pair:
    """Images are (contrasts, *grid.shape), z-scored and skull-stripped. Brain masks are (*grid.shape), 0 or 1."""

    grid: Grid
    moving: Tensor
    fixed: Tensor
    moving_brain: Tensor
    fixed_brain: Tensor

    @classmethod
    def from_stack(cls, stack: ImageStack, architecture: Architecture, backend: Backend) -> Self:
        """The first scan is the moving one. Its histogram and bias field are matched to the second's."""
        stack = downsample_stack(stack, architecture)
        channels = [stack.secondary_images.get(name, stack.images) for name in architecture.contrasts]
        moving, fixed = (np.stack([channel[index] for channel in channels]) for index in (0, 1))
        normal = stack.brain_masks & ~stack.tumor_masks
        for image, reference in zip(moving, fixed, strict=True):
            image += stack.brain_masks[0] * compute_histogram_correction(image, image[normal[0]], reference[normal[1]])
        return cls(stack.grid, *map(backend.to_device, (moving, fixed, *stack.brain_masks)))._match_bias_fields(backend)

    def _match_bias_fields(self, backend: Backend) -> Self:
        """Bias fields cause larger differences than misalignment, which a network would explain by deformation."""
        smooth = backend.build_filter(build_gaussian_matrices(self.grid, self.grid, _BIAS_SIGMA_MM))
        overlap, difference = self.moving_brain * self.fixed_brain, (self.fixed - self.moving).clamp(-2, 2)
        correction = self.moving_brain * smooth(difference * overlap) / (smooth(overlap) + 1e-3)
        return replace(self, moving=self.moving + correction)

    def swap_scans(self) -> Self:
        return replace(
            self, moving=self.fixed, fixed=self.moving, moving_brain=self.fixed_brain, fixed_brain=self.moving_brain
        )


def compute_histogram_correction(image: np.ndarray, source_values: np.ndarray, target_values: np.ndarray) -> np.ndarray:
    """The offset to `image` that maps the distribution of `source_values` to that of `target_values`."""
    subsamples = (values[:: len(values) // _MAX_SAMPLE_COUNT + 1] for values in (source_values, target_values))
    source, target = (np.quantile(values, _QUANTILES) for values in subsamples)
    return np.interp(image, source, target - source)
