"""Potential flow from sources and sinks of volume."""

import numpy as np

from regpipe.core.filters import build_dct_basis, compute_laplacian_eigenvalues
from regpipe.core.kernels import cpu


def solve_potential_flow(source: np.ndarray, reach: float) -> np.ndarray:
    """The (3, *source.shape) flow whose divergence is `source`, with decay length `reach`, in isotropic voxels."""
    bases = [build_dct_basis(size) for size in source.shape]
    coefficients = cpu.apply_separable(source, bases) / (compute_laplacian_eigenvalues(source.shape) + reach**-2)
    return -np.stack(np.gradient(cpu.apply_separable(coefficients, [basis.T for basis in bases])))
