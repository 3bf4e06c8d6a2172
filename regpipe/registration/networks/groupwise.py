"""Networks that predict one stationary velocity field per scan."""

from abc import abstractmethod

from regpipe.core.displacement import Deformation
from regpipe.core.kernels.backend import Backend
from regpipe.core.velocity import VelocityFields
from regpipe.data.stack import ImageStack
from regpipe.registration.networks.network import Network


class GroupwiseNetwork(Network):
    """As in the thesis, its deformations are not corrected for folding."""

    @abstractmethod
    def forward(self, stack: ImageStack, stage: int = -1) -> list[VelocityFields]:
        """Successive estimates up to `stage`; the last is the prediction."""

    def get_spacing(self, stage: int) -> int:
        """The input voxel size of `stage`, in mm."""
        return self.architecture.spacing

    def predict_velocities(self, stack: ImageStack, backend: Backend) -> VelocityFields:
        return self(stack)[-1].to(backend)

    def predict_deformations(self, stack: ImageStack, backend: Backend) -> list[Deformation]:
        return self.predict_velocities(stack, backend).to_deformations()
