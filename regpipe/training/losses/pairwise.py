"""The loss of pairwise networks. Images are (contrasts, *shape), and voxel weights are (*shape)."""

from functools import reduce

import numpy as np
import torch
from torch import Tensor

from regpipe.core.kernels import pytorch
from regpipe.data.stack import ImageStack
from regpipe.registration.networks.pairwise.flow import warp_volumes
from regpipe.registration.networks.pairwise.network import PairwiseNetwork
from regpipe.registration.networks.pairwise.pair import Pair
from regpipe.registration.networks.pairwise.tumor_volume import MAX_VOLUME_RATIO, compute_volume_ratio
from regpipe.training.config import TrainingConfig
from regpipe.training.losses.common import LossTerms, compute_diffusion_regularizer, compute_weighted_mean

_GAUSSIAN = np.exp([-0.5, 0, -0.5]) / np.exp([-0.5, 0, -0.5]).sum()
_SOBEL_DERIVATIVE, _SOBEL_SMOOTHING = (-1, 0, 1), (1, 2, 1)


def compute_pairwise_loss(network: PairwiseNetwork, stack: ImageStack, config: TrainingConfig, stage: int) -> LossTerms:
    pair = Pair.from_stack(stack, network.architecture, network.backend)
    flow, tumor = network(pair, stage)
    warped, fixed = sample_jittered(pair.moving, pair.fixed, flow)
    measures = {"mse": (compute_squared_error, 1), "correlation": (compute_correlation_loss, 4)}  # published weights
    measure, weight = measures[config.similarity_measure]
    terms = {"dissimilarity": measure(warped, fixed, 1 - tumor), "roughness": compute_diffusion_regularizer(flow)}
    loss = weight * terms["dissimilarity"] + config.regularization_weight * terms["roughness"]
    if config.edge_weight:
        terms["edges"] = compute_squared_error(compute_edge_map(warped), compute_edge_map(fixed), 1 - tumor)
        loss = loss + config.edge_weight * terms["edges"]
    if stage:
        terms["volume"] = compute_volume_loss(pair, flow, tumor)
        loss = loss + config.preservation_weight * terms["volume"]
    return terms | {"loss": loss, "score": loss}


def sample_jittered(moving: Tensor, fixed: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
    """Sample the warped and the fixed image at the same random point in each voxel.

    Interpolation blurs, which lowers the loss, so sampling at voxel centers would reward any subvoxel shift.
    """
    jitter = torch.rand(flow.shape, generator=torch.Generator(flow.device).manual_seed(0), device=flow.device) - 0.5
    return warp_volumes(moving, flow + jitter), warp_volumes(fixed, jitter)


def compute_volume_loss(pair: Pair, flow: Tensor, tumor: Tensor) -> Tensor:
    """The tumor's mean of max(r, 1 / r), where r is the volume ratio relative to the brain. The minimum is 1.

    Below 1 / `MAX_VOLUME_RATIO` it is extrapolated linearly, since a clamp would leave a collapsed tumor no gradient.
    """
    ratio = compute_volume_ratio(pair, flow)
    clamped = ratio.clamp(min=1 / MAX_VOLUME_RATIO)
    return compute_weighted_mean(torch.maximum(ratio, 1 / clamped + MAX_VOLUME_RATIO**2 * (clamped - ratio)), tumor)


def compute_squared_error(warped: Tensor, fixed: Tensor, weight: Tensor) -> Tensor:
    return compute_weighted_mean((warped - fixed).square().mean(dim=0), weight)


def compute_correlation_loss(warped: Tensor, fixed: Tensor, weight: Tensor) -> Tensor:
    """1 minus the weighted Pearson correlation over the whole image, averaged over the contrasts.

    The variances are weighted too; otherwise shrinking a bright, masked tumor would lower the loss.
    """
    fractions = weight.flatten() / (weight.sum() + 1e-6)
    a, b = (image.flatten(1) - (image.flatten(1) @ fractions)[:, None] for image in (warped, fixed))
    return 1 - ((a * b) @ fractions / ((a.square() @ fractions + 1e-6) * (b.square() @ fractions + 1e-6)).sqrt()).mean()


def compute_edge_map(images: Tensor) -> Tensor:
    """The Sobel gradient magnitude after a Gaussian of one voxel, divided by its maximum in each image."""

    def differentiate(axis: int) -> Tensor:
        kernels = [_SOBEL_DERIVATIVE if index == axis else _SOBEL_SMOOTHING for index in range(3)]
        matrices = map(_build_filter_matrix, images.shape[1:], kernels)
        return pytorch.apply_separable(images, [torch.as_tensor(matrix, device=images.device) for matrix in matrices])

    derivatives = map(differentiate, range(3))
    magnitude = torch.sqrt(reduce(torch.add, (derivative.square() for derivative in derivatives)) + 1e-6)
    return magnitude / magnitude.detach().amax(dim=(1, 2, 3), keepdim=True)


def _build_filter_matrix(size: int, kernel: tuple[int, ...]) -> np.ndarray:
    """The float32 (size, size) matrix of the Gaussian followed by a 3-tap `kernel`, with zero padding."""
    shifts = np.stack([np.eye(size, k=offset) for offset in (-1, 0, 1)], axis=-1)
    return ((shifts @ kernel) @ (shifts @ _GAUSSIAN)).astype(np.float32)
