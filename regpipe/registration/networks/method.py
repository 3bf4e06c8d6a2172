"""A trained network as a registration method."""

import torch

from regpipe.core.displacement import Deformation
from regpipe.core.kernels.backend import Backend
from regpipe.core.progress import report_progress
from regpipe.data.stack import ImageStack
from regpipe.io.checkpoint import Checkpoint
from regpipe.registration.networks.network import build_network
from regpipe.registration.solver.solve import solve_group


class NetworkMethod:
    """With `refine`, the network's prediction initializes the solver."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend, refine: bool, preserve_tumor_volume: bool) -> None:
        self._backend, self._refine, self._preserve_tumor_volume = backend, refine, preserve_tumor_volume
        self._network = build_network(checkpoint.architecture, backend.device, checkpoint.arrays)

    @torch.no_grad()
    def __call__(self, stack: ImageStack) -> list[Deformation]:
        report_progress("Running the network")
        if not self._refine:
            return self._network.predict_deformations(stack, self._backend)
        initial = self._network.predict_velocities(stack, self._backend)
        return solve_group(stack, self._backend, initial, preserve_tumor_volume=self._preserve_tumor_volume)
