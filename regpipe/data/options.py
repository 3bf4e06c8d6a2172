"""The options of every command that registers scans. `regpipe run --help` explains each one."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin

from regpipe.data.contrasts import parse_contrasts
from regpipe.data.grouping.rules import GroupingRules
from regpipe.data.label_schemes import parse_label_scheme
from regpipe.data.methods import DEFAULT_METHOD, DEFAULT_PRESET, METHODS, Preset, get_method_spec
from regpipe.errors import InputError

Device = Literal["auto", "cpu", "cuda"]
Space = Literal["auto", "icbm"]
TissueMethod = Literal["builtin", "atropos", "fast", "none"]
GroupOutputs = Literal["compact", "full"]
LastStep = Literal["preprocess", "report"]

TEST_FRACTION = 0.246  # the thesis's 15 of 61 subjects


class DateOrder(StrEnum):
    DAY_FIRST = "day-first"
    MONTH_FIRST = "month-first"


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a subject's sessions are preprocessed and registered.

    Attributes:
        models: The directory from `regpipe fetch-models`. HD-BET and HD-GLIO then supply the missing masks.
        tumor_model: An nnU-Net v2 model directory, which replaces HD-GLIO.
        label_scheme: What the values of the supplied tumor masks stand for; see `parse_label_scheme`.
        prescribed_dose: The radiotherapy prescription, in the unit of the dose maps.
        tissue: What labels CSF, GM and WM in sessions without labels.
        space: With "auto", a prepared series keeps its own grid, and skips N4 and the registration to ICBM.
        screening: Whether a session that disagrees with the others, or with its tumor mask, is rejected.
        preset: The baselines' settings. None means `DEFAULT_PRESET`.
        contrasts: What the solver matches. Empty means every contrast that two sessions have.
        weights: Checkpoints of the networks among `methods`.
        refine: Whether the solver refines a network's prediction.
        preserve_tumor_volume: Constrain the tumor's volume. That hides its mass effect, so expansion is not reported.
        device: "auto" selects CUDA if there is a GPU.
        threads: None means every core that the process may use.
    """

    models: Path | None = None
    tumor_model: Path | None = None
    label_scheme: str | None = None
    prescribed_dose: float | None = None
    tissue: TissueMethod = "none"
    space: Space = "auto"
    screening: bool = True
    methods: tuple[str, ...] = (DEFAULT_METHOD,)
    preset: Preset | None = None
    contrasts: tuple[str, ...] = ()
    weights: tuple[Path, ...] = ()
    refine: bool = True
    preserve_tumor_volume: bool = False
    device: Device = "auto"
    threads: int | None = None

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Build options from those `values` that name one and are not None. Lists may be comma-separated text."""
        types = {field.name: field.type for field in fields(cls)}
        given = {name: value for name, value in values.items() if name in types and value is not None}
        return cls(**{name: _convert_value(value, types[name]) for name, value in given.items()})

    def __post_init__(self) -> None:
        object.__setattr__(self, "contrasts", parse_contrasts(self.contrasts))
        if self.label_scheme is not None:
            object.__setattr__(self, "label_scheme", parse_label_scheme(str(self.label_scheme)).name)
        for field in fields(self):
            value, choices = getattr(self, field.name), get_args(field.type)
            if get_origin(field.type) is Literal and value not in choices:
                raise InputError(f"--{field.name}: {value!r} is unknown: choose among {', '.join(choices)}")
        if self.prescribed_dose is not None and not 0 < self.prescribed_dose < math.inf:
            raise InputError(f"--prescribed-dose: {self.prescribed_dose} is not a positive number")
        if self.threads is not None and self.threads < 1:
            raise InputError(f"--threads: {self.threads} is below 1")
        if not self.methods:
            raise InputError(f"--methods: is empty; choose among {', '.join(METHODS)}")
        for spec in map(get_method_spec, self.methods):
            if self.preserve_tumor_volume and not spec.preserves_volume:
                supported = ", ".join(name for name in METHODS if METHODS[name].preserves_volume)
                raise InputError(f"--preserve-tumor-volume: {spec.name} does not support it; choose among {supported}")
            if spec.presets and (self.preset or DEFAULT_PRESET) not in spec.presets:
                presets = ", ".join(spec.presets)
                raise InputError(f"method {spec.name!r} has no preset {self.preset!r}: choose among {presets}")

    def select(self, *names: str, **overrides: Any) -> "Options":
        """Options with only `names` and `overrides` set, so that no other option changes a task's cache key."""
        return Options(**{name: getattr(self, name) for name in names} | overrides)


@dataclass(frozen=True, kw_only=True)
class CohortOptions(Options):
    """Adds how a cohort is read, grouped and split. A grouping rule that is None takes its default."""

    tissue: TissueMethod = "builtin"
    space: Space = "icbm"
    input: Path | None = None
    surgeries: Path | None = None
    atlas: Path | None = None
    date_order: DateOrder | None = None
    across_surgery: bool = False
    group_size: str | None = None
    recovery_days: int | None = None
    min_span_days: int | None = None
    max_span_days: int | None = None
    until: LastStep = "report"
    group_outputs: GroupOutputs = "compact"
    batch_size: int = 20
    train: bool = False
    train_options: str = ""
    test_share: float = TEST_FRACTION

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.across_surgery and not self.surgeries and not (self.input and self.input.is_dir()):
            raise InputError("--across_surgery: needs --surgeries, a table with the columns subject and date")
        if self.train_options and not self.train:
            raise InputError("--train_options: needs --train")
        if self.batch_size < 1:
            raise InputError(f"--batch_size: {self.batch_size} is below 1")
        if not 0 <= self.test_share <= 1:
            raise InputError(f"--test_share: {self.test_share} is not in the range 0 to 1")

    @property
    def rules(self) -> GroupingRules:
        names = ("recovery_days", "min_span_days", "max_span_days")
        given: dict[str, Any] = {name: days for name in names if (days := getattr(self, name)) is not None}
        if self.group_size is not None:
            size = str(self.group_size)
            given["group_size"] = int(size) if size.isdecimal() else size.lower()
        return GroupingRules.for_surgery_pairs(**given) if self.across_surgery else GroupingRules(**given)


def split_list(text: str) -> list[str]:
    """The distinct, non-empty items of a comma-separated list."""
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))


def _convert_value(value: Any, field_type: Any) -> Any:
    if get_origin(field_type) is tuple:
        items = split_list(value) if isinstance(value, str) else value
        return tuple(map(get_args(field_type)[0], items))
    if Path in get_args(field_type):
        return Path(value) if os.fspath(value) else None
    return value
