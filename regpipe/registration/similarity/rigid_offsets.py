"""The residual rigid misalignment between a secondary contrast and its session's primary image."""

from dataclasses import replace

import numpy as np

from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import Array, Backend
from regpipe.registration.similarity.linearization import LinearizedDataTerm

_RADIUS_MM = 60
_DAMPING = 1e-3


class RigidOffsets:
    """A small translation and rotation per image, so that the velocity fields do not fit coregistration errors."""

    def __init__(self, backend: Backend, scan_count: int, grid: Grid) -> None:
        self._backend, self._center_mm = backend, (np.array(grid.shape) - 1) * grid.spacing / 2
        self._parameters = np.zeros((scan_count, 6))  # mm along the array axes; rotations as arcs at _RADIUS_MM

    def set_control_grid(self, grid: Grid) -> None:
        offsets = (np.moveaxis(np.indices(grid.shape), 0, -1) * grid.spacing - self._center_mm) / _RADIUS_MM
        basis = [
            *(np.broadcast_to(axis, offsets.shape) for axis in np.eye(3)),
            *(np.cross(axis, offsets) for axis in np.eye(3)),
        ]
        self._basis = self._backend.to_device(np.moveaxis(np.array(basis) / grid.spacing, -1, 1).reshape(6, -1))
        self._shape = grid.shape

    def compute_displacements(self) -> Array:
        """(scans, 3, *control points), in units of the control point spacing."""
        return self._to_displacements(self._parameters)

    def update_parameters(self, data_term: LinearizedDataTerm) -> LinearizedDataTerm:
        """Take a Gauss-Newton step in the rigid parameters, and return the data term after that step."""
        backend, basis = self._backend, self._basis
        gradients = backend.to_host(data_term.gradient.reshape(len(self._parameters), -1) @ basis.T)
        products = data_term.apply_total_hessian(basis.reshape(6, 3, *self._shape))
        hessians = np.array(
            [backend.to_host((fraction * products).reshape(6, -1) @ basis.T) for fraction in data_term.scan_fractions]
        )
        hessians += (_DAMPING * hessians.trace(axis1=1, axis2=2).mean() + 1e-12) * np.eye(6)
        step = -np.linalg.solve(hessians, gradients[..., None])[..., 0]
        self._parameters += step - step.mean(axis=0)
        return replace(data_term, gradient=data_term.gradient + data_term.apply_hessian(self._to_displacements(step)))

    def _to_displacements(self, parameters: np.ndarray) -> Array:
        return (self._backend.to_device(parameters) @ self._basis).reshape(len(parameters), 3, *self._shape)
