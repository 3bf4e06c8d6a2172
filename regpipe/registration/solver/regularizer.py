"""Bending energy that exempts the potential flow out of the tumor and into the CSF."""

from collections.abc import Callable

from regpipe.core.filters import build_dct_basis, compute_laplacian_eigenvalues
from regpipe.core.kernels.backend import Array, Backend
from regpipe.registration.solver.settings import SolverSettings
from regpipe.registration.solver.sources import SourceBasis, apply_gradient_transpose, compute_gradient

type Operator = Callable[[Array, Array], tuple[Array, Array]]
"""A linear map of (fields, 3, *control points) velocities and their source coefficients."""


class Regularizer:
    """The energy (|q|^2 + L^2 |grad q|^2 + m |grad v|^2 + |z|^2) / 2, with q = sqrt(w) (lap v - grad s(z)).

    v are velocities, z the coefficients of the volume sources s, w the local bending weight, L the bending length and
    m the membrane weight. An irrotational field whose divergence is s has q = 0. So mass effect, which bends sharply
    at the tumor's boundary, costs only |z|^2, while shear and noise cost the full bending energy.
    """

    def __init__(
        self, backend: Backend, tissue_fractions: Array, sources: SourceBasis, spacing_mm: int, settings: SolverSettings
    ) -> None:
        tumor = (1.4 * backend.xp.amax(tissue_fractions[:, 0], 0)).clip(0, 1)  # in any scan
        csf = (2 * tissue_fractions[:, 1].mean(0)).clip(0, 1)
        weights = settings.bending_weight / spacing_mm**4 / settings.tumor_divisor**tumor / settings.csf_divisor**csf
        self._backend, self._sources, self._apply_stencil = backend, sources, backend.kernels.apply_stencil
        self._sqrt_weights, self._ones = weights**0.5, backend.xp.ones_like(weights)
        self._length_squared = (settings.bending_length_mm / spacing_mm) ** 2
        self._membrane_weight = settings.membrane_weight / spacing_mm**2
        self._source_weight = 1 / spacing_mm**5  # energies are per cell volume and squared spacing

        bases = [build_dct_basis(size) for size in weights.shape]
        self._dct, self._inverse_dct = backend.build_filter(bases), backend.build_filter([basis.T for basis in bases])
        self._laplacian = backend.to_device(compute_laplacian_eigenvalues(weights.shape))
        self._moment_gain = weights.mean() * self._laplacian * (1 + self._length_squared * self._laplacian)

    def apply_hessian(self, velocities: Array, coefficients: Array) -> tuple[Array, Array]:
        """The energy is quadratic, so this is also its gradient."""
        bending = self._apply_stencil(velocities, 0, 1, self._sqrt_weights)
        bending -= self._sqrt_weights * compute_gradient(self._backend, self._sources.apply(coefficients))
        moment = self._apply_stencil(bending, 1, -self._length_squared, self._sqrt_weights)
        source_term = self._sources.apply_transpose(apply_gradient_transpose(self._backend, moment))
        moment -= self._membrane_weight * velocities
        return self._apply_stencil(moment, 0, 1, self._ones), self._source_weight * coefficients - source_term

    def build_preconditioner(self, damping: Array) -> Operator:
        """Approximately invert the Hessian plus `damping` times the identity on the velocities.

        This is a block factorization. With uniform weights, the DCT diagonalizes the velocities' block, and their
        response to a source. The sources' Schur complement is lumped into a diagonal.
        """
        backend, sources = self._backend, self._sources
        compliance = 1 / ((self._moment_gain + self._membrane_weight) * self._laplacian + damping)
        response = -self._moment_gain * compliance
        energy = self._filter(sources.compartments, (self._moment_gain * compliance * damping) ** 0.5) ** 2
        schur_diagonal = self._source_weight + sources.accumulate(energy)

        def precondition(velocities: Array, coefficients: Array) -> tuple[Array, Array]:
            pressure = self._filter(apply_gradient_transpose(backend, velocities), response)
            coefficients = (coefficients + sources.apply_transpose(pressure)) / schur_diagonal
            velocities = self._filter(velocities, compliance)
            velocities += compute_gradient(backend, self._filter(sources.apply(coefficients), response))
            return velocities, coefficients

        return precondition

    def _filter(self, volumes: Array, gains: Array) -> Array:
        spectrum = self._dct(volumes)
        spectrum *= gains
        return self._inverse_dct(spectrum)
