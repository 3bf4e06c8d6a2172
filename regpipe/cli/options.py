"""The options that several commands share. Each also has Nextflow's spelling, with underscores."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from regpipe.data import options as types
from regpipe.data.grouping.rules import GroupingRules
from regpipe.data.label_schemes import LABEL_SCHEMES
from regpipe.data.methods import DEFAULT_PRESET, METHODS
from regpipe.data.methods import Preset as PresetName


def define_option(name: str, description: str, **settings: Any) -> Any:
    spellings = dict.fromkeys([name.replace("_", "-"), name])
    return typer.Option(*(f"--{spelling}" for spelling in spellings), help=description, **settings)


def list_given_options(context: Any) -> list[str]:
    """The names of the options that are not left at their defaults."""
    return [name for name in context.params if getattr(context.get_parameter_source(name), "name", "") != "DEFAULT"]


def define_files(name: str, description: str) -> Any:
    return define_option(name, description, metavar="FILE...", show_default=False)


def get_arguments(context: Any, excluded: Collection[str]) -> dict[str, Any]:
    """A command's parameters as Python keywords. In a list, - becomes None."""
    return {
        name: ([None if str(item) == "-" else item for item in value] or None)
        if isinstance(value, list | tuple)
        else value
        for name, value in context.params.items()
        if name not in excluded
    }


def _define_rule(name: str, description: str) -> Any:
    """A grouping rule, whose default depends on --across_surgery."""
    default, pair_default = getattr(GroupingRules(), name), getattr(GroupingRules.for_surgery_pairs(), name)
    suffix = "" if default == pair_default else f", or {pair_default} with --across_surgery"
    return define_option(name, description, show_default=f"{default}{suffix}")


INPUT = define_option(
    "input",
    "The directory of a BIDS dataset or a public collection, or a samplesheet with the columns subject, session and "
    "date, and any of flair, t1, t1ce, t2, brain_mask, tumor_mask, labels and landmarks.",
)
Surgeries = Annotated[Path | None, define_option("surgeries", "A table of surgeries: subject, date.")]
DateOrder = Annotated[types.DateOrder | None, define_option("date_order", "How to read dates such as 03/04/2021.")]
AcrossSurgery = Annotated[
    bool, define_option("across_surgery", "Pair the last scan before each surgery with each follow-up. No growth.")
]
GroupSize = Annotated[
    str | None, _define_rule("group_size", "Scans registered together, or 'all' for all between two surgeries.")
]
RecoveryDays = Annotated[
    int | None, _define_rule("recovery_days", "Exclude scans up to this many days after a surgery.")
]
MinSpanDays = Annotated[
    int | None, _define_rule("min_span_days", "Minimum days from a group's first scan to its last.")
]
MaxSpanDays = Annotated[
    int | None, _define_rule("max_span_days", "Maximum days from a group's first scan to its last.")
]
TestShare = Annotated[float, define_option("test_share", "The fraction of subjects in the test split.", min=0, max=1)]

LabelScheme = Annotated[
    str | None,
    define_option(
        "label_scheme",
        f"The tumor masks' labels: {', '.join(LABEL_SCHEMES)}, or a list such as 1=edema,2=enhancing,3=cavity.",
        metavar="SCHEME",
    ),
]
Dates = Annotated[
    list[str] | None,
    typer.Option(metavar="DATE...", help="One per scan, as 2021-03-25 or a day number, for growth rates."),
]
SpansSurgery = Annotated[
    bool, define_option("across_surgery", "A surgery lies between the scans, so report no growth.")
]
Atlas = Annotated[
    Path | None,
    define_option("atlas", "A label map in ICBM space, for the tumor's volumes per region.", metavar="FILE"),
]
Regions = Annotated[
    list[Path] | None, define_files("regions", "A label map in a scan's space, likewise. A single one is the first's.")
]
Dose = Annotated[
    list[Path] | None, define_files("dose", "A radiotherapy dose in a scan's space, for the recurrence class.")
]
PrescribedDose = Annotated[
    float | None,
    define_option("prescribed_dose", "The prescription, in the unit of the dose maps. The field is its 95% isodose."),
]
Target = Annotated[list[Path] | None, define_files("target", "A target volume's mask in a scan's space, likewise.")]
Models = Annotated[
    Path | None,
    define_option(
        "models", "The directory from `regpipe fetch-models`: HD-BET and HD-GLIO supply missing masks.", metavar="DIR"
    ),
]
TumorModel = Annotated[
    Path | None, define_option("tumor_model", "An nnU-Net v2 model that supplies missing tumor masks.", metavar="DIR")
]
Tissue = Annotated[
    types.TissueMethod,
    define_option("tissue", "What labels CSF, GM and WM, for their Dice. atropos needs antspyx, and fast needs FSL."),
]
Space = Annotated[
    types.Space,
    define_option("space", "With auto, scans that share a grid and have brain masks keep that grid, and skip N4."),
]
Screening = Annotated[bool, typer.Option(help="Reject a scan that disagrees with the others or with its mask.")]

Method = Annotated[str, define_option("method", f"How to register: {', '.join(METHODS)}.", metavar="NAME")]
Preset = Annotated[
    PresetName | None,
    define_option("preset", "The settings of ANTs, NiftyReg, Elastix and greedy.", show_default=DEFAULT_PRESET),
]
Contrasts = Annotated[
    str | None,
    define_option(
        "contrasts",
        "What the solver matches, from flair, t1, t1ce and t2, separated by commas.",
        show_default="all that two sessions have",
    ),
]
Weights = Annotated[
    Path | None,
    define_option("weights", "A network's weights, from `regpipe train`. groupnet has shipped ones.", metavar="FILE"),
]
Refine = Annotated[bool, typer.Option(help="Let the solver refine a network's prediction.")]
PreserveTumorVolume = Annotated[
    bool, define_option("preserve_tumor_volume", "Constrain the tumor's volume. Expansion is not reported.")
]
Device = Annotated[types.Device, define_option("device", "Where to compute; auto selects a GPU if there is one.")]
Threads = Annotated[int | None, define_option("threads", "CPU threads.", min=1, show_default="all cores")]
