"""Triton forms of the kernels that `regpipe.core.kernels.cpu` documents, for CUDA tensors. They have no gradients."""

from regpipe.core.kernels.cuda.data_term import accumulate_data_terms
from regpipe.core.kernels.cuda.filters import apply_stencil
from regpipe.core.kernels.cuda.interpolation import sample_points, square_displacements, warp_array
from regpipe.core.kernels.pytorch import apply_separable

__all__ = [
    "accumulate_data_terms",
    "apply_separable",
    "apply_stencil",
    "sample_points",
    "square_displacements",
    "warp_array",
]
