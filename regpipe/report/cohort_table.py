"""The rows of the cohort's table: every subject, with or without a result."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from regpipe.data.cohort import SessionRecord, Subject
from regpipe.data.quality import Failure
from regpipe.report.tables import Cell, Row, build_cell, parse_flags, parse_number

STATUSES = {
    "failed": "Failed",
    "unmeasured": "No result",
    "flagged": "Flagged",
    "warning": "Warning",
    "excluded": "Excluded scans",
    "passed": "Passed",
}
"""The name of each status, the gravest first."""

FIGURE_HEADINGS = {
    "days": ("Interval", "days"),
    "first_tumor_ml": ("First", "ml"),
    "tumor_ml": ("Last", "ml"),
    "change_ml": ("Change", "ml"),
    "expansion_ml": ("Expansion", "ml"),
    "net_infiltration_ml": ("Net infiltration", "ml"),
    "midline_shift_mm": ("Midline shift", "mm"),
}
"""By column of growth.csv: its name and unit."""


class Remark(NamedTuple):
    """`status` is a key of `STATUSES`. `session` is None for the subject as a whole."""

    status: str
    session: str | None
    message: str


@dataclass(frozen=True)
class Interval:
    """The `rows` of growth.csv for the sessions between two surgeries."""

    rows: Sequence[Row]

    @cached_property
    def summary(self) -> Row:
        """The last row that has a change in volume, or else the last row."""
        return next((row for row in reversed(self.rows) if row["change_ml"]), self.rows[-1])

    @property
    def label(self) -> str:
        return f"{self.summary['first_session']} \N{RIGHTWARDS ARROW} {self.summary['later_session']}"

    @property
    def flags(self) -> tuple[str, ...]:
        """Those of all rows."""
        return tuple(dict.fromkeys(flag for row in self.rows for flag in parse_flags(row)))

    @property
    def cells(self) -> list[Cell]:
        """One for each of `FIGURE_HEADINGS`."""
        days, *figures = (build_cell(self.summary, name, decimals=int(name != "days")) for name in FIGURE_HEADINGS)
        return [days._replace(remarks=(self.label,), flags=self.flags), *figures]

    def list_volumes(self) -> list[tuple[float, float]]:
        """The days since the interval's first tumor mask, and the tumor's ml, wherever both are known."""
        first_ml = next(filter(None, (row["first_tumor_ml"] for row in self.rows)), None)
        points = [(parse_number(row, "days"), parse_number(row, "tumor_ml")) for row in self.rows]
        points.insert(0, (0, float(first_ml) if first_ml else None))
        return [(days, ml) for days, ml in points if days is not None and ml is not None]


@dataclass(frozen=True)
class SubjectRow:
    """`page` is relative to the cohort's. `needs_growth` is whether any subject of the cohort has a growth figure."""

    subject: Subject
    page: str | None
    intervals: Sequence[Interval]
    failures: Sequence[Failure]
    excluded: Mapping[SessionRecord, str]
    needs_growth: bool

    @property
    def name(self) -> str:
        return self.subject.identifier

    @cached_property
    def remarks(self) -> list[Remark]:
        """Failures of groups are only counted, as a subject may have thousands."""
        records, issues = self.subject.records, self.subject.issues
        return [
            *(Remark("failed", f.session or None, f.reason) for f in self.failures if not (f.group or f.method)),
            *(
                Remark("excluded", record.session, self.excluded[record])
                for record in records
                if record in self.excluded
            ),
            *(Remark("warning", issue.session, issue.message) for issue in issues if issue.severity == "warning"),
        ]

    @cached_property
    def statuses(self) -> list[str]:
        """The keys of `STATUSES` that apply, in its order."""
        has_growth = any(interval.summary["change_ml"] for interval in self.intervals)
        conditions = {remark.status: True for remark in self.remarks} | {
            "failed": bool(self.failures),
            "unmeasured": not (has_growth if self.needs_growth else self.page),
            "flagged": any(interval.flags for interval in self.intervals),
        }
        return [status for status in STATUSES if conditions.get(status)] or ["passed"]

    def get_session_status(self, session: str) -> str:
        return next((remark.status for remark in self.remarks if remark.session == session), "passed")


def group_intervals(rows: Iterable[Row]) -> defaultdict[str, list[Interval]]:
    """The rows of a cohort's growth.csv, by subject."""
    groups, intervals = defaultdict(list), defaultdict(list)
    for row in rows:
        groups[row["subject"], row["interval"]].append(row)
    for (subject, _), group in groups.items():
        intervals[subject].append(Interval(group))
    return intervals
