"""The numba kernels, for numpy arrays. `pytorch` and `cuda` (Triton) implement the same functions."""

from regpipe.core.kernels.cpu.data_term import accumulate_data_terms
from regpipe.core.kernels.cpu.filters import apply_separable, apply_stencil
from regpipe.core.kernels.cpu.interpolation import sample_points, square_displacements, warp_array

__all__ = [
    "accumulate_data_terms",
    "apply_separable",
    "apply_stencil",
    "sample_points",
    "square_displacements",
    "warp_array",
]
