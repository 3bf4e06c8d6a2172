"""The Gauss-Newton approximation of the data term."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from regpipe.core.grid import Shape
from regpipe.core.kernels.backend import Array, Backend

_VOXEL_OUTLIER_RATIO = 10.0  # the squared residual, over the variance, at which a voxel's weight is halved
_REGION_OUTLIER_RATIO = 3.0  # the same, for the mean squared residual around a control point
_VARIANCE_FLOOR = 0.003  # keeps the field smooth for images without noise
_PRIOR_DOF = 0.3
_SYMMETRIC_INDICES = (0, 3, 4, 3, 1, 5, 4, 5, 2)


@dataclass(frozen=True)
class PyramidLevel:
    """The spacing of the voxels and of the control points, the Gauss-Newton iterations, and the data term's weight."""

    spacing_mm: int
    control_spacing_mm: int
    iteration_count: int
    data_weight: float


@dataclass(frozen=True, eq=False)
class LinearizedDataTerm:
    """A quadratic model of the data term per mm^2, for velocity updates in units of the control point spacing.

    Attributes:
        gradient: (scans, 3, *control points).
        hessian: (3, 3, *control points), summed over the scans.
        scan_fractions: (scans, 1, *control points), each scan's fraction of `hessian`.
    """

    gradient: Array
    hessian: Array
    scan_fractions: Array

    def apply_hessian(self, update: Array) -> Array:
        """The change in `gradient`. It is 0 for an update common to all scans, which moves their mean with them."""
        deviation = update - (self.scan_fractions * update).sum(0)
        deviation *= self.scan_fractions
        return self.apply_total_hessian(deviation)

    def apply_total_hessian(self, update: Array) -> Array:
        """`hessian` times each of (n, 3, *control points) updates."""
        product = self.hessian[0] * update[:, :1]
        product += self.hessian[1] * update[:, 1:2]
        product += self.hessian[2] * update[:, 2:]
        return product

    @property
    def mean_eigenvalue(self) -> Array:
        """A third of the trace of `hessian`, (*control points)."""
        return (self.hessian[0, 0] + self.hessian[1, 1] + self.hessian[2, 2]) / 3


def linearize_data_term(
    backend: Backend, warped: Array, variance: float | Array, control_shape: Shape, level: PyramidLevel
) -> tuple[LinearizedDataTerm, float | Array]:
    """Linearize the residuals of (scans, a, b, c) warped features about their mean.

    Also returns the mean squared residual, which is the next iteration's `variance`.
    """
    scan_count, stride = len(warped), level.control_spacing_mm // level.spacing_mm
    outlier_variance = _VOXEL_OUTLIER_RATIO * variance
    sums = backend.kernels.accumulate_data_terms(warped, outlier_variance, stride, control_shape) / stride**3
    squared_error, dof = sums[-2] + _VARIANCE_FLOOR * sums[-1], sums[-1]
    variance = backend.to_scalar((squared_error.sum() / (dof.sum() + 1e-6)).clip(_VARIANCE_FLOOR))

    # Inverse-variance weights per control point, with a Cauchy factor that rejects regions of changed tissue.
    local_variance = (squared_error + _PRIOR_DOF * variance) / (dof + _PRIOR_DOF)
    outlier_ratio = squared_error / ((dof + 1e-3) * variance * _REGION_OUTLIER_RATIO)
    weight = level.data_weight / (local_variance * (1 + outlier_ratio**2) * level.spacing_mm**2)
    traces = sums[3 * scan_count : 4 * scan_count, None]
    # Indexing with a list would copy that list to the device, and so synchronize it.
    hessian = backend.xp.stack([sums[4 * scan_count + index] for index in _SYMMETRIC_INDICES])
    linearized = LinearizedDataTerm(
        gradient=sums[: 3 * scan_count].reshape(scan_count, 3, *control_shape) * (weight / stride),
        hessian=hessian.reshape(3, 3, *control_shape) * weight,
        scan_fractions=traces / (traces.sum(0) + 1e-12),
    )
    return linearized, variance


def sum_data_terms(
    backend: Backend, terms: Sequence[tuple[list[int], LinearizedDataTerm]], scan_count: int
) -> LinearizedDataTerm:
    """Sum the terms of several contrasts, each paired with the indices of its scans."""
    first = terms[0][1]
    if len(terms) == 1 and len(first.gradient) == scan_count:
        return first
    shape = first.mean_eigenvalue.shape
    gradient, traces = (backend.to_device(np.zeros((scan_count, n, *shape), np.float32)) for n in (3, 1))
    for scan_indices, term in terms:
        gradient[scan_indices] += term.gradient
        traces[scan_indices] += term.scan_fractions * term.mean_eigenvalue
    return LinearizedDataTerm(gradient, sum(term.hessian for _, term in terms), traces / (traces.sum(0) + 1e-12))
