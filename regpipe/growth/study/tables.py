"""All that is measured about one series' tumor, and its tables."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from regpipe.core.threads import parallel_map
from regpipe.data.quality import QualityIssue
from regpipe.data.registration import Registration
from regpipe.growth.measure import Growth, measure_series
from regpipe.growth.study.lesions import LesionRow, track_lesions
from regpipe.growth.study.locations import RecurrenceRow, RegionRow, build_recurrence_rows, build_region_rows
from regpipe.growth.study.response import ResponseRow, build_response_rows
from regpipe.growth.study.tumor import TRACKED_COMPARTMENTS, VolumeRow, build_volume_rows, list_session_tumors
from regpipe.growth.table import GROWTH_COLUMNS, build_growth_rows

TABLE_COLUMNS = {
    "growth_consecutive": GROWTH_COLUMNS,
    "volumes": VolumeRow._fields,
    "response": ResponseRow._fields,
    "lesions": LesionRow._fields,
    "regions": RegionRow._fields,
    "recurrence": RecurrenceRow._fields,
}
"""By the name of each table besides growth.csv."""


@dataclass(frozen=True, eq=False)
class Study:
    """The measurements of one series.

    Attributes:
        growths: Each later session against the first that has a tumor mask.
        tables: The formatted rows of each of `TABLE_COLUMNS` that has any.
        issues: Those that the measurement adds to the registration's.
    """

    growths: list[Growth] = field(default_factory=list)
    tables: dict[str, list[list[str]]] = field(default_factory=dict)
    issues: tuple[QualityIssue, ...] = ()


def measure_study(registration: Registration) -> Study:
    """Only the volumes are measured across a surgery, or if one session has a tumor mask."""
    registration = registration.calibrated
    if not (series := measure_series(registration)):
        volumes = _format_rows(build_volume_rows(list_session_tumors(registration, registration.issues)))
        return Study(tables={"volumes": volumes} if volumes else {})
    growths, pairs = series.compare_with_baseline(), list(pairwise(series.masked_indices))
    consecutive = [growth for growth in growths if (growth.first, growth.later) == pairs[0]]
    consecutive += parallel_map(lambda pair: series.compare_sessions(*pair), pairs[1:])
    issues = dict.fromkeys(issue for growth in (*growths, *consecutive) for issue in growth.issues)

    tumors = list_session_tumors(registration, [*registration.issues, *issues])
    lesions = [row for compartment in TRACKED_COMPARTMENTS for row in track_lesions(tumors, compartment)]
    tables = {
        "growth_consecutive": build_growth_rows(registration, consecutive),
        "volumes": _format_rows(build_volume_rows(tumors)),
        "response": _format_rows(build_response_rows(tumors, lesions)),
        "lesions": _format_rows(lesions),
        "regions": _format_rows(build_region_rows(registration.scans, tumors, growths)),
        "recurrence": _format_rows(build_recurrence_rows(registration.scans, tumors)),
    }
    new_issues = tuple(issue for issue in issues if issue not in registration.issues)
    return Study(growths, {name: rows for name, rows in tables.items() if rows}, new_issues)


def _format_rows(rows: Iterable[tuple[object, ...]]) -> list[list[str]]:
    """Six significant digits suit both a volume in ml and a slow tumor's rate in percent per day."""
    return [
        ["" if cell is None else f"{cell:z.6g}" if isinstance(cell, float) else str(cell) for cell in row]
        for row in rows
    ]
