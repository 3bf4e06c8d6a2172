"""The solver's hyperparameters."""

from dataclasses import dataclass

from regpipe.registration.similarity.linearization import PyramidLevel


@dataclass(frozen=True)
class SolverSettings:
    levels: tuple[PyramidLevel, ...] = (
        PyramidLevel(4, 8, 7, 0.3),
        PyramidLevel(2, 6, 4, 0.25),
        PyramidLevel(1, 4, 3, 1.0),
    )
    cg_iteration_count: int = 14
    tumor_margin_mm: float = 1.6
    """Wider than the default, because the sources would let the field follow a lesion's unmasked rim."""

    bending_weight: float = 30.0
    """Weight of the squared Laplacian."""
    bending_length_mm: float = 11.0
    """Below this scale, the Laplacian's gradient costs more than the Laplacian."""
    membrane_weight: float = 0.005
    """Weight of the squared gradient, which bounds the field outside the brain."""
    tumor_divisor: float = 5.0
    """Divides `bending_weight` in the tumor, which may also shear, as `csf_divisor` does in CSF."""
    csf_divisor: float = 6.0

    source_spacing_mm: float = 24.0
    """The distance between the coefficients of the volume sources."""
    source_scales: tuple[float, float] = (0.5, 0.3)
    """The prior standard deviation of a source coefficient in the tumor and in CSF."""

    volume_penalty_weight: float = 10.0
    """For `preserve_tumor_volume`, relative to the data term's Hessian. Higher values only displace the tumor."""
