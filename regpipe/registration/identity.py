"""The `affine` method: linear alignment without deformation."""

from regpipe.core.displacement import Deformation
from regpipe.core.kernels.backend import Backend
from regpipe.core.velocity import VelocityFields
from regpipe.data.stack import ImageStack

_CONTROL_SPACING_MM = 8


def build_identity_deformations(
    stack: ImageStack, backend: Backend, preserve_tumor_volume: bool = False
) -> list[Deformation]:
    """The identity satisfies `preserve_tumor_volume`, so that argument is ignored."""
    return VelocityFields.zeros(
        len(stack.images), stack.grid.with_spacing(_CONTROL_SPACING_MM), backend
    ).to_deformations()
