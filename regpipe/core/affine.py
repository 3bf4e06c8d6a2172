"""Rotations and affine transforms. Importing scipy for these would slow down every start."""

import numpy as np
from numpy.typing import ArrayLike


def find_nearest_rotation(matrix: np.ndarray) -> np.ndarray:
    """The rotation in a 3x3 matrix's polar decomposition."""
    left, _, right = np.linalg.svd(matrix)
    return left @ np.diag([1, 1, np.linalg.det(left @ right)]) @ right


def build_anchored_affine(matrix: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The 4x4 affine with the 3x3 linear part `matrix` that maps the point `source` to `target`."""
    affine = build_affine(shift=target - matrix @ source)
    affine[:3, :3] = matrix
    return affine


def build_rotation(vector: np.ndarray) -> np.ndarray:
    """Rodrigues' formula: the rotation about a vector by its length in radians."""
    angle, cross = np.linalg.norm(vector), np.cross(np.eye(3), vector)
    return np.eye(3) + np.sinc(angle / np.pi) * cross + np.sinc(angle / (2 * np.pi)) ** 2 / 2 * cross @ cross


def apply_affine(matrix: np.ndarray, points: ArrayLike) -> np.ndarray:
    """Map (3, ...) points through a 4x4 matrix."""
    points = np.asarray(points)
    transformed = matrix[:3, :3] @ points.reshape(3, -1)
    transformed += matrix[:3, 3:]
    return transformed.reshape(points.shape)


def build_affine(scale: ArrayLike = 1, shift: ArrayLike = 0) -> np.ndarray:
    """The 4x4 matrix of x -> scale * x + shift."""
    matrix = np.eye(4)
    matrix[:3, :3] *= np.asarray(scale)
    matrix[:3, 3] = shift
    return matrix
