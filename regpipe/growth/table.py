"""The columns and rows of growth.csv."""

from collections.abc import Sequence
from pathlib import Path

from regpipe.data.label_schemes import WHOLE_TUMOR
from regpipe.data.registration import Registration
from regpipe.growth.measure import FIGURES_WITH_INTERVALS, Growth, get_bound_names
from regpipe.growth.shift import BANDS_MM
from regpipe.io.tables import write_table

_CHANGES = ("change_ml", "expansion_ml", "infiltration_ml", "regression_ml", "net_infiltration_ml")
_MEASUREMENTS = ("first_tumor_ml", "tumor_ml", *_CHANGES, "displaced_ml", "midline_shift_mm", "csf_change_ml")
_RATES = (*_CHANGES, "midline_shift_mm", "csf_change_ml")
_BOUNDS = tuple(bound for name in FIGURES_WITH_INTERVALS for bound in get_bound_names(name))

GROWTH_COLUMNS = (
    *("first_scan", "later_scan", "first_session", "later_session", "days"),
    *_MEASUREMENTS,
    "csf_source",
    *(f"shift_{near}_to_{far}_mm" for near, far in BANDS_MM),
    *(f"{name}_per_year" for name in _RATES),
    "swelling_ml",
    *_BOUNDS,
    "not_detectable",
    "compartment",
    "flags",
)


def build_growth_rows(registration: Registration, growths: Sequence[Growth]) -> list[list[str]]:
    """One row of `GROWTH_COLUMNS` for each growth. Scans count from 1, and unknown values are empty."""
    return [[_format_cell(value) for value in _get_row_values(registration, growth)] for growth in growths]


def write_growth(path: Path, registration: Registration, growths: Sequence[Growth]) -> None:
    write_table(path, GROWTH_COLUMNS, build_growth_rows(registration, growths))


def _get_row_values(registration: Registration, growth: Growth) -> list[object]:
    pair = (growth.first, growth.later)
    return [
        *(index + 1 for index in pair),
        *(registration.scans[index].session.label for index in pair),
        growth.days,
        *(getattr(growth, name) for name in _MEASUREMENTS),
        growth.csf_source,
        *growth.shifts_mm,
        *(growth.compute_annual_rate(getattr(growth, name)) for name in _RATES),
        growth.swelling_ml,
        *(getattr(growth, name) for name in _BOUNDS),
        ";".join(growth.not_detectable),
        WHOLE_TUMOR,
        ";".join(growth.flags),
    ]


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:z.3f}" if isinstance(value, float) else str(value)
