"""The registry of registration methods. A new method needs its implementation and one entry here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from regpipe.core.tools import ANTS, Tool
from regpipe.data.contrasts import CONTRASTS, PRIMARY_CONTRAST
from regpipe.errors import InputError

Preset = Literal["quick", "tuned", "thesis"]
PRESETS: tuple[Preset, ...] = get_args(Preset)
DEFAULT_PRESET: Preset = "quick"
DEFAULT_METHOD = "solver"

GROUPWISE_LOSS_FIELDS = ("smoothness", "masking", "csf_dice", "free_tumor")
PRESERVATION_FIELDS = ("soft_mask", "volume_weight")
_PAIRWISE_FIELDS = ("spacing", "smoothness", "size", "contrasts", "affine", "similarity", "edge_weight")


@dataclass(frozen=True)
class TrainingSpec:
    """How a network's training differs from that of the others.

    Attributes:
        fields: The fields of `TrainingConfig` that affect it, apart from those that affect every network.
        fixed_spacing: The voxel size in mm, if it cannot be set.
        is_supervised: Whether the loss uses a simulated sample's true velocities.
        similarity: The default of a pairwise network, as is `contrasts`.
    """

    fields: tuple[str, ...] = ()
    fixed_spacing: int | None = None
    takes_any_group_size: bool = False
    is_supervised: bool = False
    similarity: Literal["mse", "correlation"] = "correlation"
    contrasts: tuple[str, ...] = (PRIMARY_CONTRAST,)


@dataclass(frozen=True)
class MethodSpec:
    """What is known of a method without importing it.

    Attributes:
        kind: "builtin" methods and "network"s run on a `Backend`; "baseline"s run an external `tool` on the CPU.
        entry_point: Relative to `regpipe.registration`: a function, a `Network` class, or a baseline's module.
        description: For the report's methods paragraph.
        citation: A key of `report.references.REFERENCES`.
        is_pairwise: Whether it takes exactly two sessions.
        preserves_volume: Whether it supports `preserve_tumor_volume`.
        shipped_weights: The file in `registration/networks` that is used if the user gives no weights.
    """

    name: str
    kind: Literal["builtin", "network", "baseline"]
    entry_point: str
    description: str
    citation: str | None = "thesis"
    is_pairwise: bool = False
    is_deformable: bool = True
    preserves_volume: bool = False
    shipped_weights: str | None = None
    presets: tuple[Preset, ...] = ()
    tool: Tool | None = None
    training: TrainingSpec = TrainingSpec()

    @property
    def import_path(self) -> str:
        return f"regpipe.registration.{self.entry_point}"

    @property
    def shipped_weights_path(self) -> Path | None:
        directory = Path(__file__).parents[1] / "registration" / "networks"
        return directory / self.shipped_weights if self.shipped_weights else None


def _define_unet(name: str, class_name: str, description: str, *fields: str) -> MethodSpec:
    training = TrainingSpec(("spacing", *GROUPWISE_LOSS_FIELDS, *fields))
    return MethodSpec(name, "network", f"networks.unet:{class_name}", description, training=training)


def _define_pairwise(name: str, class_name: str, description: str, *fields: str, **defaults: Any) -> MethodSpec:
    entry_point = f"networks.pairwise.{name}:{class_name}"
    training = TrainingSpec((*_PAIRWISE_FIELDS, *PRESERVATION_FIELDS, *fields), **defaults)
    return MethodSpec(
        name, "network", entry_point, description, name, is_pairwise=True, preserves_volume=True, training=training
    )


def _define_baseline(name: str, tool: Tool, presets: tuple[Preset, ...] = PRESETS) -> MethodSpec:
    return MethodSpec(name, "baseline", f"baselines.{name}", tool.name, name, presets=presets, tool=tool)


NIFTYREG = Tool("NiftyReg", "conda install -c conda-forge niftyreg", programs=["reg_f3d", "reg_transform"])
ELASTIX = Tool("Elastix", "pip install 'itk-elastix>=0.25'", modules=["itk", "itk.ElastixPython"])
GREEDY = Tool("greedy", "pip install 'picsl-greedy>=1.4'", modules=["picsl_greedy"])

_SPECS = (
    MethodSpec(
        "solver",
        "builtin",
        "solver.solve:solve_group",
        "regpipe's solver for masked, centered stationary velocity fields",
        preserves_volume=True,
    ),
    MethodSpec(
        "affine",
        "builtin",
        "identity:build_identity_deformations",
        "the linear alignment alone",
        citation=None,
        is_deformable=False,
        preserves_volume=True,
    ),
    MethodSpec(
        "groupnet",
        "network",
        "networks.groupnet:GroupNet",
        "regpipe's groupwise network groupnet",
        shipped_weights="groupnet.safetensors",
        training=TrainingSpec(GROUPWISE_LOSS_FIELDS, fixed_spacing=2, takes_any_group_size=True, is_supervised=True),
    ),
    _define_unet("unet", "UNet", "a groupwise U-Net"),
    _define_unet("unet-2stage", "TwoStageUNet", "a two-stage groupwise U-Net", "coarse_smoothness"),
    _define_pairwise(
        "transmorph", "InceptionTransMorph", "Inception-TransMorph", "inception", similarity="mse", contrasts=CONTRASTS
    ),
    _define_pairwise("voxelmorph", "VoxelMorph", "VoxelMorph"),
    _define_pairwise("vtn", "VolumeTweening", "a volume tweening network"),
    _define_baseline("ants", ANTS),
    _define_baseline("niftyreg", NIFTYREG),
    _define_baseline("elastix", ELASTIX),
    _define_baseline("greedy", GREEDY, presets=("quick", "tuned")),  # the thesis did not run greedy
)

METHODS = {spec.name: spec for spec in _SPECS}
NETWORKS = tuple(spec.name for spec in _SPECS if spec.kind == "network")
PAIRWISE = tuple(spec.name for spec in _SPECS if spec.is_pairwise)
BASELINES = tuple(spec.name for spec in _SPECS if spec.kind == "baseline")


def get_method_spec(name: str) -> MethodSpec:
    if name not in METHODS:
        raise InputError(f"method {name!r} is unknown: choose among {', '.join(METHODS)}")
    return METHODS[name]
