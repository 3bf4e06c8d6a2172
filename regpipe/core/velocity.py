"""Stationary velocity fields, and their integration to diffeomorphisms."""

from dataclasses import dataclass, replace

import numpy as np

from regpipe.core.displacement import Deformation, DisplacementField, compute_determinant
from regpipe.core.filters import build_gaussian_matrices, build_interpolation_matrices
from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import Array, Backend

_SQUARING_COUNT = 5
_MIN_JACOBIAN = 0.1


@dataclass(frozen=True, eq=False)
class VelocityFields:
    """One field per scan on the control points `grid`: `values` is (scans, 3, *grid.shape), in voxels of `grid`."""

    values: Array
    grid: Grid
    backend: Backend

    @classmethod
    def zeros(cls, scan_count: int, grid: Grid, backend: Backend) -> "VelocityFields":
        return cls(backend.to_device(np.zeros((scan_count, 3, *grid.shape), np.float32)), grid, backend)

    def add_update(self, update: Array) -> "VelocityFields":
        """Add `update` and subtract the mean over the scans, which keeps the mean space unbiased."""
        values = self.values + update
        return VelocityFields(values - values.mean(0), self.grid, self.backend)

    def resample(self, grid: Grid) -> "VelocityFields":
        """Interpolate onto another isotropic grid with the same axes."""
        values = self.backend.build_filter(build_interpolation_matrices(self.grid, grid))(self.values)
        return VelocityFields(values * float(self.grid.spacing[0] / grid.spacing[0]), grid, self.backend)

    def to(self, backend: Backend) -> "VelocityFields":
        """Move to `backend`, detached from autograd."""
        values = self.values if isinstance(self.values, np.ndarray) else self.values.detach()
        return VelocityFields(backend.to_device(values), self.grid, backend)

    def integrate(self, time: float = 1) -> list[Array]:
        """Per scan, exp(`time` v) as (3, *grid.shape) continuous indices, by scaling and squaring."""
        return list(self._compute_positions(time))

    def to_deformations(self) -> list[Deformation]:
        return self._create_deformations(self._compute_positions(1), self._compute_positions(-1))

    def to_unfolded_deformations(self) -> list[Deformation]:
        """`to_deformations`, after smoothing the velocities wherever the discretized transform nearly folds."""
        velocities, backend, near_folding_ml = self, self.backend, 0.0
        while True:
            forward, inverse = velocities._compute_positions(1), velocities._compute_positions(-1)
            components = backend.xp.concatenate([forward, inverse]).swapaxes(0, 1)
            jacobians = compute_determinant(backend.xp.gradient(components, axis=(2, 3, 4)))
            is_near_folding = (jacobians < _MIN_JACOBIAN).any(0)
            if not is_near_folding.any():
                deformations = self._create_deformations(forward, inverse)
                return [replace(deformation, near_folding_ml=near_folding_ml) for deformation in deformations]
            near_folding_ml = max(near_folding_ml, int(is_near_folding.sum()) * self.grid.voxel_ml)
            blur = backend.build_filter(build_gaussian_matrices(self.grid, self.grid, 1.5 * self.grid.spacing))
            weights = (20 * blur(backend.to_device(is_near_folding))).clip(0, 1)
            # The factor 0.9 guarantees termination.
            velocities = velocities.add_update(weights * (0.9 * blur(velocities.values) - velocities.values) / 2)

    def _compute_positions(self, time: float) -> Array:
        """`integrate` as one (scans, 3, *grid.shape) array."""
        scaled = self.values * (time / 2**_SQUARING_COUNT)
        positions = self.backend.kernels.square_displacements(scaled, _SQUARING_COUNT)
        positions += self.backend.build_index_grid(self.grid.shape)
        return positions

    def _create_deformations(self, forward: Array, inverse: Array) -> list[Deformation]:
        """`forward` and `inverse` are the positions at times 1 and -1."""
        identity = self.backend.build_index_grid(self.grid.shape)
        displacements = (self.backend.to_host(positions - identity) for positions in (forward, inverse))
        fields = ([DisplacementField.from_voxel_displacements(u, self.grid) for u in scans] for scans in displacements)
        return list(map(Deformation, *fields))
