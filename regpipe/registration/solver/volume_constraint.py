"""Preserving the tumor's volume relative to the brain's."""

from regpipe.core.displacement import compute_determinant
from regpipe.core.kernels.backend import Array, Backend
from regpipe.registration.similarity.linearization import LinearizedDataTerm

_MIN_JACOBIAN = 0.2


class VolumeConstraint:
    """An augmented Lagrangian: where any scan has tumor, each Jacobian determinant must equal its mean over the brain.

    The change in the log determinant is linearized as the divergence of the velocity update.
    """

    def __init__(self, backend: Backend, tissue_fractions: Array, data_term: LinearizedDataTerm, weight: float) -> None:
        xp, interior, scan_count = backend.xp, (slice(1, -1),) * 3, len(tissue_fractions)
        tumor, brain = xp.amax(tissue_fractions[:, 0], 0), xp.amax(tissue_fractions[:, 2], 0)
        self._xp, self._brain_weights = xp, brain / brain.sum()
        self._multipliers: Array | None = None
        self._weights = xp.zeros_like(tumor)  # 0 on the boundary, where the differences wrap around
        self._weights[interior] = (
            (2 * tumor[interior]).clip(0, 1) * weight * data_term.mean_eigenvalue.mean() / scan_count
        )

    def update_multipliers(self, positions: list[Array]) -> None:
        """Also set `negative_gradient`, (scans, 3, *control points). `positions` are `VelocityFields.integrate`'s."""
        xp = self._xp
        jacobians = [
            compute_determinant([xp.gradient(axis) for axis in scan]).clip(_MIN_JACOBIAN) for scan in positions
        ]
        ratios = xp.stack([jacobian / (jacobian * self._brain_weights).sum() for jacobian in jacobians])
        violation = self._weights * xp.log(ratios)
        # Only a violation that remains after a step estimates the multipliers; that of the initial velocities does not.
        self._multipliers = 0 * violation if self._multipliers is None else self._multipliers + violation
        self.negative_gradient = self._compute_gradient(self._multipliers + violation)

    def apply_hessian(self, update: Array) -> Array:
        divergence = sum(self._differentiate(update[:, axis], axis) for axis in range(3))
        return -self._compute_gradient(self._weights * divergence)

    def _compute_gradient(self, values: Array) -> Array:
        return self._xp.stack([self._differentiate(values, axis) for axis in range(3)], 1)

    def _differentiate(self, values: Array, axis: int) -> Array:
        return (self._xp.roll(values, -1, axis + 1) - self._xp.roll(values, 1, axis + 1)) / 2
