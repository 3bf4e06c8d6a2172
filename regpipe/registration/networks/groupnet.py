"""A permutation-equivariant network for any number of scans.

At each pyramid level, it maps the linearized data term of each warped scan to an update of that scan's velocity.
All scans share the weights, and interact only through means over the group.
"""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from regpipe.core.displacement import Deformation
from regpipe.core.kernels import pytorch
from regpipe.core.kernels.backend import Backend, get_numpy_backend
from regpipe.core.velocity import VelocityFields
from regpipe.data.architecture import Architecture
from regpipe.data.stack import ImageStack
from regpipe.registration.networks.groupwise import GroupwiseNetwork
from regpipe.registration.networks.layers import LEAKY_SLOPE, build_convolution, build_field_head
from regpipe.registration.similarity.data_term import DataTerm
from regpipe.registration.similarity.linearization import LinearizedDataTerm, PyramidLevel

_LEVELS = (PyramidLevel(6, 12, 2, 1.0), PyramidLevel(4, 8, 2, 1.0), PyramidLevel(2, 6, 2, 0.25))
_FEATURE_COUNT = 22
_WIDTHS = (16, 32, 48)
_HESSIAN_DAMPING = 0.02


class GroupNet(GroupwiseNetwork):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.stages = nn.ModuleList([nn.ModuleList(_UpdateUNet() for _ in _LEVELS)])

    def forward(self, stack: ImageStack, stage: int = -1) -> list[VelocityFields]:
        # The data term needs no autograd, so on the CPU it can use the compiled kernels.
        kernels = get_numpy_backend() if self.backend.device == "cpu" else self.backend
        similarity = DataTerm(replace(stack, secondary_images={}, compares_primary=True), kernels)
        coarsest_grid = stack.grid.with_spacing(_LEVELS[0].control_spacing_mm)
        estimates = [VelocityFields.zeros(len(stack.images), coarsest_grid, self.backend)]
        for level, update in zip(_LEVELS, self.stages[0], strict=True):
            velocities = estimates[-1].resample(similarity.set_level(level))
            for _ in range(level.iteration_count):
                data_term = similarity.linearize(velocities.to(kernels))
                inputs = _build_inputs(
                    data_term, torch.as_tensor(similarity.sample_tissue_fractions()), velocities.values.detach()
                )
                update_mm = self.run_layers(update, inputs, len(update.lift))
                velocities = velocities.add_update(update_mm / level.control_spacing_mm)
                estimates.append(velocities)
        return estimates[1:]

    def predict_deformations(self, stack: ImageStack, backend: Backend) -> list[Deformation]:
        return self.predict_velocities(stack, backend).to_unfolded_deformations()


def _build_inputs(data_term: LinearizedDataTerm, tissue_fractions: Tensor, velocities: Tensor) -> Tensor:
    """(scans, _FEATURE_COUNT, *control points), each of order 1 for any noise level and group size."""
    gradient, hessian, fractions, mean_diagonal = map(
        torch.as_tensor, (data_term.gradient, data_term.hessian, data_term.scan_fractions, data_term.mean_eigenvalue)
    )
    scale = 1 / (fractions * mean_diagonal + _HESSIAN_DAMPING)
    inputs = [
        (-10 * gradient * scale).asinh(),  # the Gauss-Newton step
        (-30 * gradient).asinh(),  # the negative gradient
        fractions * scale * hessian[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]],  # the Hessian's anisotropy
        (scale * _HESSIAN_DAMPING).log() / 2,
        tissue_fractions,
        velocities,
        pytorch.apply_stencil(velocities, 0, 5, torch.ones_like(mean_diagonal)),
    ]
    return torch.cat(inputs, dim=1)


class _GroupConvolution(nn.Module):
    """A per-scan convolution whose group mean is normalized and mixed.

    No loss constrains the group mean. Unnormalized, it grows until the scans' differences are lost to rounding.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.own, self.shared = build_convolution(in_channels, out_channels), nn.Conv3d(out_channels, out_channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        per_scan = self.own(features)
        mean = per_scan.mean(dim=0, keepdim=True)
        common = self.shared(mean * (1 + mean.square().mean(dim=1, keepdim=True)).rsqrt())
        return functional.leaky_relu(per_scan + (common - mean), LEAKY_SLOPE)


class _UpdateUNet(nn.Module):
    """A small U-Net on the control points, from input features to a velocity update in mm."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv3d(_FEATURE_COUNT, _WIDTHS[0], 1)
        self.down = nn.ModuleList(_GroupConvolution(*widths) for widths in pairwise((_WIDTHS[0], *_WIDTHS)))
        self.lift = nn.ModuleList(nn.Conv3d(wide, narrow, 1) for narrow, wide in pairwise(_WIDTHS))
        self.up = nn.ModuleList(_GroupConvolution(width, width) for width in _WIDTHS)
        self.head = build_field_head(_WIDTHS[0], 3)

    def forward(self, inputs: Tensor) -> Tensor:
        skips = [self.down[0](self.stem(inputs))]
        for layer in self.down[1:]:
            kernel_size = [min(size, 2) for size in skips[-1].shape[2:]]
            skips.append(layer(functional.avg_pool3d(skips[-1].float(), kernel_size, ceil_mode=True)))
        features = skips[-1] + self.up[-1](skips[-1])
        for skip, lift, layer in reversed(list(zip(skips, self.lift, self.up, strict=False))):
            features = skip + functional.interpolate(lift(features), skip.shape[2:], mode="trilinear")
            features = features + layer(features)
        return self.head(features - features.mean(dim=0))
