"""Mutual information as a function of transform parameters."""

from collections.abc import Callable

import numpy as np

from regpipe.core.kernels.cpu.mutual_information import compute_mutual_information
from regpipe.core.volume import Volume

_FINITE_DIFFERENCE_STEP = 1e-5


def evaluate_mutual_information(
    parameters: np.ndarray,
    build_affines: Callable[[np.ndarray], np.ndarray],
    image: Volume,
    points: np.ndarray,
    bins: np.ndarray,
) -> tuple[float, np.ndarray]:
    """Return the mutual information, in nats, of `bins` and `image` at the transformed `points`, and its gradient.

    Args:
        build_affines: From (m, k) parameters to (m, 4, 4) maps of `points` into the RAS mm of `image`.
        image: Intensities from 0 to 1.
        points: (4, n), homogeneous and float32.
        bins: The (n,) histogram bins of the fixed image at `points`.
    """
    perturbed = parameters + _FINITE_DIFFERENCE_STEP * np.eye(len(parameters) + 1, len(parameters), -1)
    to_voxels = (image.grid.inverse @ build_affines(perturbed))[:, :3]
    value, gradient = compute_mutual_information(image.data, to_voxels[0], points, bins)
    return value, ((to_voxels[1:] - to_voxels[0]) / _FINITE_DIFFERENCE_STEP * gradient).sum(axis=(1, 2))
