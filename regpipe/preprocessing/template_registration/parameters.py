"""The 12 parameters of an affine from the ICBM template to a scan.

They are a translation, a rotation vector, log scales and shears, about the center of the template's brain. One unit
of each displaces the brain by about 1 mm, which conditions the optimization.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import block_diag
from scipy.spatial.transform import Rotation

_TRANSLATION, _ROTATION, _SCALE, _SHEAR = slice(0, 3), slice(3, 6), slice(6, 9), slice(9, 12)
_RADIUS_MM = 50
_TEMPLATE_CENTER = np.array([0.0, -22.0, 10.0])
_TYPICAL_SCALE = 0.92  # the template is larger than most brains

SCALE_AND_SHEAR = slice(6, 12)
BOUNDS = _RADIUS_MM * np.repeat([np.inf, np.inf, 0.3, 0.2], 3)
REGULARIZER = block_diag(np.zeros((6, 6)), np.eye(3) - 0.99 / 3, np.eye(3))
"""A quadratic form that penalizes scales and shears, and isotropic scaling hardly at all."""


def build_parameters(center: np.ndarray, rotation_degrees: ArrayLike = (0, 0, 0), scale: float = 1) -> np.ndarray:
    """`center` is the brain's, in RAS mm. `scale` is relative to a typical brain."""
    return np.r_[center, _RADIUS_MM * np.r_[np.radians(rotation_degrees), np.log([scale] * 3), np.zeros(3)]]


def compute_rotation_degrees(parameters: np.ndarray) -> float:
    return float(np.degrees(Rotation.from_rotvec(parameters[_ROTATION] / _RADIUS_MM).magnitude()))


def build_template_affine(parameters: np.ndarray) -> np.ndarray:
    """The 4x4 map from ICBM RAS points to the scan's."""
    return build_template_affines(parameters[None])[0]


def build_template_affines(parameters: np.ndarray) -> np.ndarray:
    """(n, 4, 4) affines from (n, 12) parameters."""
    relative = parameters / _RADIUS_MM
    stretch = np.zeros((len(parameters), 3, 3))
    stretch[:, [0, 1, 2], [0, 1, 2]] = _TYPICAL_SCALE * np.exp(relative[:, _SCALE])
    stretch[:, [0, 0, 1], [1, 2, 2]] = stretch[:, [1, 2, 2], [0, 0, 1]] = relative[:, _SHEAR] / 2
    affines = np.tile(np.eye(4), (len(parameters), 1, 1))
    affines[:, :3, :3] = Rotation.from_rotvec(relative[:, _ROTATION]).as_matrix() @ stretch
    affines[:, :3, 3] = parameters[:, _TRANSLATION] - affines[:, :3, :3] @ _TEMPLATE_CENTER
    return affines
