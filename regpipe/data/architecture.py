"""The hyperparameters that a checkpoint stores to rebuild its network. Imports no torch."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

NetworkSize = Literal["paper", "small", "tiny"]
SoftMask = Literal["sigmoid", "sine", "hard-1", "hard-1.5", "hard-2"]


@dataclass(frozen=True)
class Architecture:
    """Only pairwise networks depart from the defaults. The field names are part of the checkpoint format.

    Attributes:
        method: One of `NETWORKS`.
        scans: The group size, or None for any.
        spacing: The finest input voxel size, in mm.
        size: The published widths and depths, or reduced ones.
        inception: Whether Inception blocks fuse the contrasts, which are otherwise stacked as channels.
        affine: Whether the scans are aligned linearly first, instead of by their headers.
        soft_mask: How a volume-preserving network estimates the tumor. None for other networks.
    """

    method: str
    scans: int | None
    spacing: int
    size: NetworkSize = "paper"
    contrasts: tuple[str, ...] = ("flair",)
    inception: bool = False
    affine: bool = True
    soft_mask: SoftMask | None = None

    @property
    def preserves_tumor_volume(self) -> bool:
        return self.soft_mask is not None

    def to_metadata(self) -> dict[str, Any]:
        """Omits default values, so that a new field changes no checkpoint's checksum."""
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> Self:
        architecture = cls(**metadata)
        return replace(architecture, contrasts=tuple(architecture.contrasts))  # JSON has only lists
