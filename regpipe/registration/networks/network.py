"""The base class of all networks, and their construction from an `Architecture`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pkgutil import resolve_name

import numpy as np
import torch
from torch import Tensor, nn

from regpipe.core.displacement import Deformation
from regpipe.core.kernels.backend import Backend, get_torch_backend
from regpipe.core.velocity import VelocityFields
from regpipe.data.architecture import Architecture
from regpipe.data.methods import METHODS
from regpipe.data.stack import ImageStack
from regpipe.registration.networks.transfer import NonBlockingBackend


class Network(nn.Module, ABC):
    """`stages` are trained in order, each while the others are frozen."""

    stages: nn.ModuleList
    supports_cuda_graph = False
    """Whether `forward` accepts a stack of device tensors, and never synchronizes with the host."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.mixed_precision = False

    @abstractmethod
    def predict_velocities(self, stack: ImageStack, backend: Backend) -> VelocityFields:
        """The prediction as initial velocities for the solver."""

    @abstractmethod
    def predict_deformations(self, stack: ImageStack, backend: Backend) -> list[Deformation]:
        """The unrefined prediction."""

    def initialize_stage(self, stage: int) -> None:
        """Initialize `stage` after the previous one is trained. By default its weights stay random."""

    @property
    def backend(self) -> Backend:
        return NonBlockingBackend(**vars(get_torch_backend(next(self.parameters()).device.type)))

    def run_layers(self, layers: nn.Module, volumes: Tensor, pooling_count: int) -> Tensor:
        """With `mixed_precision`, only `layers` run in bfloat16: field positions need float32."""
        # On the CPU, torch 2.15 gets bfloat16 gradients wrong for volumes that pooling has made two voxels deep.
        is_deep_enough = volumes.shape[2] > 2 ** (pooling_count + 1)
        with torch.autocast(volumes.device.type, torch.bfloat16, enabled=self.mixed_precision and is_deep_enough):
            return layers(volumes.contiguous(memory_format=torch.channels_last_3d)).float()

    def load_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})


def build_network(architecture: Architecture, device: str, arrays: Mapping[str, np.ndarray] | None = None) -> Network:
    """A network in evaluation mode, with the weights in `arrays` or random ones."""
    network = resolve_name(METHODS[architecture.method].import_path)(architecture)
    if arrays:
        network.load_arrays(arrays)
    return network.to(device, memory_format=torch.channels_last_3d).eval()


def copy_to_arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """C-contiguous host copies."""
    return {name: tensor.numpy(force=True).copy() for name, tensor in tensors.items()}
