"""The kernels of `regpipe.core.kernels.cpu`, which documents them, for torch tensors on any device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from regpipe.core.grid import Shape


def apply_separable(volumes: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    first, second, third = matrices
    volumes = second @ (volumes.float() @ third.T)
    return (first @ volumes.flatten(-2)).unflatten(-1, volumes.shape[-2:])


def apply_stencil(volumes: Tensor, identity_weight: float, laplacian_weight: float, scale: Tensor) -> Tensor:
    out = identity_weight * volumes
    for axis in (-3, -2, -1):
        flux = laplacian_weight * volumes.diff(dim=axis)
        out.narrow(axis, 0, flux.shape[axis]).add_(flux)
        out.narrow(axis, 1, flux.shape[axis]).sub_(flux)
    return scale * out


def sample_points(volumes: Tensor, positions: Tensor) -> Tensor:
    # grid_sample expects coordinates in reverse axis order, from -1 to 1.
    normalized = [2 * position / (size - 1) - 1 for position, size in zip(positions, volumes.shape[1:], strict=True)]
    grid = torch.stack(normalized[::-1], dim=-1).reshape(1, 1, 1, -1, 3)
    values = functional.grid_sample(volumes[None], grid, padding_mode="border", align_corners=True)
    return values.reshape(len(volumes), *positions.shape[1:])


def square_displacements(displacements: Tensor, count: int) -> Tensor:
    axes = (torch.arange(size, dtype=torch.float32, device=displacements.device) for size in displacements.shape[2:])
    identity, fields = torch.stack(torch.meshgrid(*axes, indexing="ij")), list(displacements)
    for _ in range(count):
        fields = [field + sample_points(field, identity + field) for field in fields]
    return torch.stack(fields)


def warp_array(volume: Tensor, positions: Tensor, to_control: np.ndarray, shape: Shape, fill: float = 0) -> Tensor:
    matrices = [
        _build_interpolation_matrix(size, to_control[axis, axis], to_control[axis, 3], control_count, volume.device)
        for axis, (size, control_count) in enumerate(zip(shape, positions.shape[1:], strict=True))
    ]
    indices = apply_separable(positions, matrices)
    is_inside = torch.stack([(p >= -0.5) & (p < size - 0.5) for p, size in zip(indices, volume.shape, strict=True)])
    return sample_points(volume[None].float(), indices)[0].where(is_inside.all(dim=0), fill)


def accumulate_data_terms(
    warped: Tensor, outlier_variance: float | Tensor, stride: int, control_shape: Shape
) -> Tensor:
    padded, interior = functional.pad(warped, (1,) * 6, value=torch.nan), (slice(None), *[slice(1, -1)] * 3)
    gradients = torch.stack([(padded.roll(-1, axis) - padded.roll(1, axis))[interior] / 2 for axis in (1, 2, 3)], dim=1)
    is_valid = (warped + gradients.sum(dim=1)).isfinite()
    valid_count = is_valid.sum(dim=0).clamp(min=1)
    values, gradient = warped.where(is_valid, 0), gradients.where(is_valid[:, None], 0).sum(dim=0) / valid_count
    weights = (is_valid & (valid_count > 1)) / (1 + (values - values.sum(dim=0) / valid_count) ** 2 / outlier_variance)
    total_weight = weights.sum(dim=0)
    residuals = values - (weights * values).sum(dim=0) / (total_weight + 1e-12)
    terms = [
        *(weighted * gradient for weighted in weights * residuals),
        weights * (gradient**2).sum(dim=0),
        total_weight * gradient[[0, 1, 2, 0, 0, 1]] * gradient[[0, 1, 2, 1, 2, 2]],
        torch.stack([(weights * residuals**2).sum(dim=0), total_weight * (1 - 1 / valid_count)]),
    ]
    gather = create_gather_matrices(warped.shape[1:], stride, control_shape, warped.device)
    return torch.cat([apply_separable(term, gather) for term in terms])


def create_gather_matrices(shape: Shape, stride: int, control_shape: Shape, device: torch.device) -> list[Tensor]:
    """The separable filter that sums voxels onto control points `stride` voxels apart, with trilinear weights."""
    return [
        _build_interpolation_matrix(size, 1 / stride, 0, control_count, device).T
        for size, control_count in zip(shape, control_shape, strict=True)
    ]


def _build_interpolation_matrix(
    size: int, scale: float, shift: float, control_count: int, device: torch.device
) -> Tensor:
    """(size, control_count) linear interpolation weights, for voxels at control index `scale * index + shift`."""
    positions = (torch.arange(size, device=device) * float(scale) + float(shift)).clamp(0, control_count - 1)
    return (1 - (torch.arange(control_count, device=device) - positions[:, None]).abs()).clamp(min=0)
