"""Volume sources: the divergence that a growing tumor or a compressed ventricle gives a velocity field."""

from regpipe.core.filters import build_gaussian_matrices
from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import Array, Backend
from regpipe.core.velocity import VelocityFields

_FULL_LESION_ML = 5


class SourceBasis:
    """Maps (fields, 2, *source_grid.shape) coefficients, for tumor and CSF, to (fields, *control points) divergences.

    A source is smooth within its compartment, and ends at the compartment's boundary.

    Attributes:
        compartments: (2, *control points), the fractions of tumor and CSF times their `scales`.
        accumulate: Sums (..., *control points) volumes onto the source grid; the transpose of the interpolation.
    """

    def __init__(
        self, tissue_fractions: Array, velocities: VelocityFields, source_grid: Grid, scales: tuple[float, float]
    ) -> None:
        backend, xp = velocities.backend, velocities.backend.xp
        # The fields are stationary, so a source must avoid the positions that normal tissue passes through.
        tumor = xp.amax(tissue_fractions[:, :1], 0)
        tumor = xp.amin(xp.concatenate([backend.kernels.sample_points(tumor, p) for p in velocities.integrate(-1)]), 0)
        tumor = (2 * tumor - 0.3).clip(0, 1)  # restores the boundary that downsampling and interpolation blurred
        # CSF gives way to a lesion. Without one, its sources would only fit noise.
        lesion_ml = tissue_fractions[:, 0].sum((1, 2, 3)).max() * velocities.grid.voxel_ml
        csf = tissue_fractions[:, 1].mean(0) * (lesion_ml / _FULL_LESION_ML).clip(0, 1)
        self.compartments = xp.stack([scales[0] * tumor, scales[1] * csf])

        matrices = build_gaussian_matrices(source_grid, velocities.grid, 0.6 * source_grid.spacing)
        self._interpolate = backend.build_filter(matrices)
        self.accumulate = backend.build_filter([matrix.T for matrix in matrices])

    def apply(self, coefficients: Array) -> Array:
        return (self._interpolate(coefficients) * self.compartments).sum(1)

    def apply_transpose(self, volumes: Array) -> Array:
        return self.accumulate(volumes[:, None] * self.compartments)


def compute_gradient(backend: Backend, volumes: Array) -> Array:
    """(n, 3, a, b, c) central differences of (n, a, b, c) volumes, 0 on the boundary."""
    half = volumes / 2
    gradient = backend.xp.zeros((len(half), 3, *half.shape[1:]), dtype=half.dtype, device=backend.device)
    gradient[:, 0, 1:-1] = half[:, 2:] - half[:, :-2]
    gradient[:, 1, :, 1:-1] = half[:, :, 2:] - half[:, :, :-2]
    gradient[:, 2, :, :, 1:-1] = half[:, :, :, 2:] - half[:, :, :, :-2]
    return gradient


def apply_gradient_transpose(backend: Backend, fields: Array) -> Array:
    """The transpose of `compute_gradient`: the negative divergence."""
    total = backend.xp.zeros_like(fields[:, 0])
    for axis in range(3):
        leading = (slice(None),) * (axis + 1)
        interior = fields[:, axis][*leading, 1:-1]
        total[*leading, 2:] += interior
        total[*leading, :-2] -= interior
    return total / 2
