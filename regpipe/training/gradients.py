"""The forward and backward pass of one training step, run eagerly or replayed as a CUDA graph."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from regpipe.registration.networks.network import Network
from regpipe.registration.networks.transfer import upload_array
from regpipe.training.config import TrainingConfig
from regpipe.training.datasets.dataset import Sample
from regpipe.training.datasets.loader import convert_arrays
from regpipe.training.losses.common import LossTerms
from regpipe.training.losses.selection import compute_loss_terms

type GradientFunction = Callable[[Sample], LossTerms]
"""Sets the parameters' clipped gradients for a prepared sample, and returns the detached loss terms."""

_MAX_GRADIENT_NORM = 1.0
_WARMUP_STEP_COUNT = 2


def prepare_sample(network: Network, sample: Sample) -> Sample:
    """Convert the sample's arrays to the type that `network` reads: device tensors, or numpy arrays."""
    convert = partial(upload_array, device=network.backend.device) if network.supports_cuda_graph else np.asarray
    return replace(sample, stack=convert_arrays(sample.stack, convert))


def build_gradient_function(
    network: Network, config: TrainingConfig, stage: int, allow_graph: bool
) -> GradientFunction:
    """Use a CUDA graph where `network` and `config` permit one. `allow_graph` requires samples on one grid."""
    eager_function = partial(compute_gradients, network, config, stage)
    is_static = allow_graph and network.supports_cuda_graph and not config.weight_by_change
    return _GraphedGradients(eager_function) if is_static and network.backend.device == "cuda" else eager_function


def compute_gradients(network: Network, config: TrainingConfig, stage: int, sample: Sample) -> LossTerms:
    network.zero_grad()
    terms = compute_loss_terms(network, sample, config, stage)
    weight = sample.weight if config.weight_by_change else 1
    (weight * terms["loss"]).backward()
    # On CUDA this check would synchronize every step, so divergence is detected before the next checkpoint instead.
    torch.nn.utils.clip_grad_norm_(
        network.parameters(), weight * _MAX_GRADIENT_NORM, error_if_nonfinite=terms["loss"].is_cpu, foreach=True
    )
    return {name: term.detach() for name, term in terms.items()}


class _GraphedGradients:
    """Captures `function` on the first call. Replays write to the captured `.grad` tensors, which must not be reset."""

    def __init__(self, function: GradientFunction) -> None:
        self._function, self._graph = function, torch.cuda.CUDAGraph()
        self._terms: LossTerms = {}

    def __call__(self, sample: Sample) -> LossTerms:
        if not self._terms:
            self._capture_graph(sample)
        for name in ("images", "brain_masks", "tumor_masks"):
            getattr(self._sample.stack, name).copy_(getattr(sample.stack, name))
        self._graph.replay()
        return {name: term.clone() for name, term in self._terms.items()}

    def _capture_graph(self, sample: Sample) -> None:
        self._sample = replace(sample, stack=convert_arrays(sample.stack, Tensor.clone))
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARMUP_STEP_COUNT):  # autotunes cuDNN and uploads the filter matrices
                self._function(self._sample)
        # "thread_local" lets the DataLoader's thread pin memory meanwhile.
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._terms = self._function(self._sample)
