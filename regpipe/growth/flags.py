"""Which quality issues flag a row of growth.csv, and which of its figures they invalidate."""

from collections.abc import Iterator

from regpipe.data.methods import METHODS
from regpipe.data.quality import QualityIssue
from regpipe.data.registration import Registration
from regpipe.growth.cavity import NewFluid

SPLIT = ("expansion_ml", "infiltration_ml", "regression_ml", "net_infiltration_ml", "swelling_ml", "model")
SHIFTS = ("displaced_ml", "shifts_mm", "midline_shift_mm")
VOLUMES = ("first_tumor_ml", "tumor_ml", "change_ml")

INVALIDATED_FIGURES: dict[str, tuple[str, ...]] = {
    "coverage": (*VOLUMES, *SPLIT, *SHIFTS, "csf_change_ml"),
    "doubtful_mask": (*VOLUMES, *SPLIT, *SHIFTS, "csf_change_ml"),
    "empty_mask": ("change_ml", *SPLIT, *SHIFTS, "csf_change_ml"),
    "empty_first_mask": (*VOLUMES, "infiltration_ml", "regression_ml", "net_infiltration_ml", "model"),
    "moved_duplicate": (*VOLUMES, *SPLIT, *SHIFTS, "csf_change_ml"),
    "header_distance": (*SPLIT, *SHIFTS, "csf_change_ml"),
    "no_deformation": (*SPLIT, *SHIFTS),
    "preserved_volume": (*SPLIT, *SHIFTS),
    "ambiguous_labels": (*VOLUMES, *SPLIT),
    "new_cavity": SPLIT,
    "thick_slices": (*SHIFTS, "csf_change_ml"),
    "sagittal_slices": ("midline_shift_mm",),
    "brain_coverage": ("displaced_ml", "csf_change_ml"),
    **dict.fromkeys(("csf_contrast", "mask_source", "session_order"), ()),
    # Apart from "anatomy", these are warnings only because the user has verified the scans.
    **dict.fromkeys(("anatomy", "consistency", "duplicate", "mirrored", "scale", "tumor_mask"), ()),
}
"""By check, the attributes of `Growth` that become None. `model` stands for the maps. Other checks give no flag."""


def list_measurable_indices(registration: Registration) -> list[int]:
    """The sessions that may shape what a series shares: no issue of their own invalidates their deformation."""
    figures = {*SPLIT, *SHIFTS}
    invalid = {issue.session for issue in registration.issues if figures <= {*INVALIDATED_FIGURES.get(issue.check, ())}}
    return [index for index in range(len(registration.scans)) if registration.get_session_name(index) not in invalid]


def find_issues(
    registration: Registration, first: int, later: int, new_fluid: NewFluid, csf_source: str | None
) -> tuple[QualityIssue, ...]:
    """The issues that affect growth between the scans at indices `first` and `later`."""
    first_name, later_name = map(registration.get_session_name, (first, later))
    issues = [
        issue
        for issue in registration.issues
        if issue.session in (None, first_name, later_name) and issue.check in INVALIDATED_FIGURES
    ]
    issues += _check_method(registration)
    if new_fluid.is_cavity:
        message = (
            f"{new_fluid.volume_ml:.0f} ml of fluid has replaced tumor since {first_name}, as after a resection, so "
            "expansion and infiltration are not measured; declare a surgery with --surgeries or --across-surgery"
        )
        issues.append(QualityIssue("new_cavity", message, session=later_name))
    if not csf_source:
        message = (
            "CSF cannot be told from tissue, so growth into a ventricle counts as infiltration; give tissue labels"
        )
        issues.append(QualityIssue("csf_contrast", message, session=later_name))
    sources = [registration.scans[index].session.sources.get("tumor") for index in (first, later)]
    # A correction keeps the conventions of the mask that it corrects.
    if len(set(sources) - {None, "corrected"}) > 1:
        message = (
            f"the tumor mask's source ({sources[1]}) differs from that of {first_name} ({sources[0]}), "
            "and a difference in outlining counts as infiltration or regression"
        )
        issues.append(QualityIssue("mask_source", message, session=later_name))
    return tuple(issues)


def _check_method(registration: Registration) -> Iterator[QualityIssue]:
    """Whether the method's deformation can show mass effect."""
    if (spec := METHODS.get(registration.method)) and not spec.is_deformable:
        yield QualityIssue(
            "no_deformation",
            f"Method {spec.name} estimates no deformation, so expansion, infiltration and shifts are not measured",
        )
    elif registration.provenance.get("preserve_tumor_volume"):
        yield QualityIssue(
            "preserved_volume",
            "The tumor's volume was preserved, which suppresses its mass effect, "
            "so expansion, infiltration and shifts are not measured",
        )
