"""The losses of groupwise networks."""

from functools import partial, reduce
from itertools import combinations

import torch
from torch import Tensor
from torch.nn import functional

from regpipe.core.filters import build_box_matrices, build_interpolation_matrices, build_resizing_matrices
from regpipe.core.kernels import pytorch
from regpipe.core.velocity import VelocityFields
from regpipe.data.stack import CSF_Z_THRESHOLD, ImageStack
from regpipe.registration.networks.layers import resize_volumes, warp_to_mean
from regpipe.registration.networks.transfer import upload_array, upload_matrices
from regpipe.training.config import TrainingConfig
from regpipe.training.losses.common import LossTerms, compute_diffusion_regularizer, compute_weighted_mean

_WINDOW_MM = 9
_MIN_WINDOW = 3
_TUMOR_DILATION = 3
_ESTIMATE_DECAY = 0.6  # the weight of each estimate relative to the next
_NEAR_TUMOR_WEIGHT = 5
_NEAR_TUMOR_MM = 20


def local_correlation(images: Tensor, mean: Tensor, window: int) -> Tensor:
    """The squared correlation of (scans, a, b, c) images with their mean in each window, from 0 to 1."""
    images, mean = images.float(), mean.float()  # squares overflow in half precision
    matrices = upload_matrices(build_box_matrices(mean.shape, window), mean.device.type)
    local_mean, local_group_mean = pytorch.apply_separable(images, matrices), pytorch.apply_separable(mean, matrices)
    # Rounding can take a flat window's variance below zero, and its covariance past the variances.
    variance = (pytorch.apply_separable(images * images, matrices) - local_mean**2).clamp(min=0)
    mean_variance = (pytorch.apply_separable(mean * mean, matrices) - local_group_mean**2).clamp(min=0)
    covariance = pytorch.apply_separable(images * mean, matrices) - local_mean * local_group_mean
    return (covariance**2 / (variance * mean_variance + 1e-5)).clamp(max=1)


def compute_unsupervised_loss(
    stack: ImageStack, velocities: VelocityFields, spacing: int, smoothness: float, config: TrainingConfig
) -> LossTerms:
    """The thesis's loss: negative local correlation where all scans are normal-appearing, plus the regularizer."""
    backend, grid = velocities.backend, stack.grid.with_spacing(spacing)
    resize = partial(resize_volumes, source=stack.grid, target=grid, backend=backend)
    images, brains, tumors = (
        upload_array(array, backend.device) for array in (stack.images, stack.brain_masks, stack.tumor_masks)
    )
    channels = {"image": resize(images), "mask": resize(brains & ~tumors if config.masking else brains)}
    if config.csf_dice:
        channels["csf"] = resize((images < CSF_Z_THRESHOLD) & ~tumors)
    if config.free_tumor:
        channels["tumor"] = functional.max_pool3d(resize(tumors), 2 * _TUMOR_DILATION + 1, 1, _TUMOR_DILATION)
    volumes = warp_to_mean(torch.stack(list(channels.values()), dim=1), grid, velocities)
    warped = dict(zip(channels, volumes.unbind(dim=1), strict=True))

    loss_mask = (warped["mask"] > 0.5).all(dim=0)
    window = max(_WINDOW_MM // spacing | 1, _MIN_WINDOW)  # in voxels, and odd
    correlation = local_correlation(warped["image"], warped["image"].mean(dim=0), window)
    similarity = compute_weighted_mean(correlation.mean(dim=0), loss_mask)
    regularizer_weight = None
    if config.free_tumor:
        downsample = backend.build_filter(build_interpolation_matrices(grid, velocities.grid))
        regularizer_weight = 1 - downsample((warped["tumor"] > 0.5).all(dim=0))
    terms = {"score": -similarity, "roughness": compute_diffusion_regularizer(velocities.values, regularizer_weight)}
    terms["loss"] = smoothness * terms["roughness"] - similarity
    if config.csf_dice:
        pairs = combinations(warped["csf"], 2)
        terms["csf_dice"] = torch.stack([2 * (a * b).sum() / (a.sum() + b.sum() + 1e-6) for a, b in pairs]).mean()
        terms["loss"] = terms["loss"] + config.csf_dice * (1 - terms["csf_dice"])
    return terms


def compute_supervised_loss(stack: ImageStack, estimates: list[VelocityFields], truth: VelocityFields) -> LossTerms:
    """The distance in mm of each estimate from the true velocities, weighted most near a tumor."""
    backend, errors = estimates[0].backend, []
    truth = truth.to(backend)
    downsample = backend.build_filter(build_resizing_matrices(stack.grid, truth.grid))
    brain, tumor = (
        downsample(backend.to_device(masks.any(axis=0))) for masks in (stack.brain_masks, stack.tumor_masks)
    )
    box_matrices = build_box_matrices(truth.grid.shape, 2 * round(_NEAR_TUMOR_MM / truth.grid.spacing[0]) + 1)
    near_tumor = (10 * backend.build_filter(box_matrices)(tumor)).clamp(max=1)
    weight = 0.02 + brain * (1 + _NEAR_TUMOR_WEIGHT * near_tumor * (1 - 0.8 * tumor))
    for estimate in estimates:
        residual = (estimate.resample(truth.grid).values - truth.values) * float(truth.grid.spacing[0])
        errors.append(compute_weighted_mean((residual.square().sum(dim=1) + 1e-4).sqrt().mean(dim=0), weight))
    loss = reduce(torch.add, (_ESTIMATE_DECAY**age * error for age, error in enumerate(reversed(errors))))
    return {"loss": loss, "score": errors[-1]}
