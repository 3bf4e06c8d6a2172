"""Training hyperparameters. The defaults are the papers'; docs/networks.md lists the exceptions."""

from dataclasses import dataclass
from typing import Literal

from regpipe.data.architecture import Architecture, NetworkSize, SoftMask
from regpipe.data.contrasts import parse_contrasts
from regpipe.data.methods import GROUPWISE_LOSS_FIELDS, METHODS, NETWORKS, PAIRWISE, PRESERVATION_FIELDS, TrainingSpec
from regpipe.errors import InputError

Similarity = Literal["mse", "correlation"]

_GROUPWISE_SMOOTHNESS = 10.0
_PAIRWISE_SMOOTHNESS = {"mse": 1.0, "correlation": 6.0}
_VOLUME_WEIGHTS = {"mse": 0.3, "correlation": 1.5}  # the paper's 0.1 does not preserve a bright tumor


@dataclass(frozen=True)
class TrainingConfig:
    """`regpipe train --help` explains each field. None selects the network's default. Checkpoints store the names."""

    method: str = "unet-2stage"
    spacing: int = 1
    epochs: int = 200
    steps_per_epoch: int | None = None
    learning_rate: float | None = None
    patience: int = 15
    anneal: bool = False
    mixed_precision: bool | None = None
    seed: int = 0
    weight_by_change: bool = False
    smoothness: float | None = None

    coarse_smoothness: float = 10.0
    masking: bool = True
    csf_dice: float = 0.0
    free_tumor: bool = False

    size: NetworkSize = "paper"
    contrasts: str | None = None
    inception: bool = True
    affine: bool = True
    similarity: Similarity | None = None
    edge_weight: float = 0.0
    preserve_tumor_volume: bool = False
    soft_mask: SoftMask = "sigmoid"
    volume_weight: float | None = None

    def __post_init__(self) -> None:
        if self.method not in NETWORKS:
            raise InputError(f"--method: {self.method!r} is not a network; choose among {', '.join(NETWORKS)}")

    @property
    def spec(self) -> TrainingSpec:
        return METHODS[self.method].training

    @property
    def initial_learning_rate(self) -> float:
        if self.learning_rate is not None:
            return self.learning_rate
        return 1e-4 if self.method in PAIRWISE and self.size == "paper" else 1e-3

    @property
    def similarity_measure(self) -> Similarity:
        return self.similarity or self.spec.similarity

    @property
    def regularization_weight(self) -> float:
        """The regularizer's weight, lambda."""
        if self.smoothness is not None:
            return self.smoothness
        return _PAIRWISE_SMOOTHNESS[self.similarity_measure] if self.method in PAIRWISE else _GROUPWISE_SMOOTHNESS

    @property
    def preservation_weight(self) -> float:
        return _VOLUME_WEIGHTS[self.similarity_measure] if self.volume_weight is None else self.volume_weight

    @property
    def required_contrasts(self) -> tuple[str, ...]:
        """The contrasts that every session must have."""
        if self.method in PAIRWISE and self.contrasts:
            return tuple(parse_contrasts(self.contrasts.split(",")))
        return self.spec.contrasts

    def find_unused_fields(self, simulated: bool) -> dict[str, str]:
        """The fields that would have no effect on this training, each with the reason."""
        unsupported = {name for spec in METHODS.values() for name in spec.training.fields} - set(self.spec.fields)
        reasons: dict[str, str] = {}
        if not self.preserve_tumor_volume:
            reasons |= dict.fromkeys(PRESERVATION_FIELDS, "without --preserve-tumor-volume")
        if simulated and self.spec.is_supervised:
            reasons |= dict.fromkeys(
                GROUPWISE_LOSS_FIELDS, f"as {self.method} learns from the simulation's true fields"
            )
        return reasons | dict.fromkeys(unsupported, f"on {self.method}")

    def build_architecture(self, group_sizes: set[int]) -> Architecture:
        """The architecture to train on groups of these sizes."""
        if self.method in PAIRWISE:
            return self._build_pairwise_architecture(group_sizes)
        if self.preserve_tumor_volume:
            raise InputError(
                f"--preserve-tumor-volume: {self.method} cannot be trained for it; {', '.join(PAIRWISE)} can"
            )
        spacing = self.spec.fixed_spacing or self.spacing
        if self.spec.takes_any_group_size:
            return Architecture(self.method, None, spacing)
        if len(group_sizes) > 1:
            raise InputError(f"--group-size: {self.method} needs groups of one size, not {sorted(group_sizes)}")
        return Architecture(self.method, max(group_sizes), spacing)

    def _build_pairwise_architecture(self, group_sizes: set[int]) -> Architecture:
        if group_sizes != {2}:
            raise InputError(f"--group-size: {self.method} registers pairs, not {max(group_sizes)} scans; set it to 2")
        inception = self.inception and "inception" in self.spec.fields
        soft_mask = self.soft_mask if self.preserve_tumor_volume else None
        return Architecture(
            self.method, 2, self.spacing, self.size, self.required_contrasts, inception, self.affine, soft_mask
        )
