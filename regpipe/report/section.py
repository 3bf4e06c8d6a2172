"""One registered series on a subject's page."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from regpipe.comparison.metrics.group import Metric
from regpipe.data.cohort import Date
from regpipe.data.quality import QualityIssue
from regpipe.data.registration import Registration

if TYPE_CHECKING:
    from regpipe.growth.measure import Growth


@dataclass(frozen=True, eq=False)
class Section:
    """`growths` compare each later session with the reference session, and are empty if growth was not measured.

    Attributes:
        tables: The `tables` of a `Study`, whose `issues` are `growth_issues`.
        directory: The POSIX path from the page to the series' CSV files. None if they are not written.
        first_date: The date of day 0.
    """

    registration: Registration
    growths: list["Growth"]
    metrics: list[Metric]
    tables: dict[str, list[list[str]]] = field(default_factory=dict)
    growth_issues: tuple[QualityIssue, ...] = ()
    directory: str | None = "."
    first_date: Date | None = None

    @property
    def title(self) -> str:
        return f"{self.labels[0]} to {self.labels[-1]}"

    @property
    def reference_index(self) -> int:
        return self.growths[0].first if self.growths else 0

    @cached_property
    def labels(self) -> list[str]:
        """Each session's display name."""
        return [scan.session.label or f"Scan {number}" for number, scan in enumerate(self.registration.scans, 1)]

    @cached_property
    def days(self) -> list[float | None]:
        """Each session's days since `first_date`. A page shows no calendar date."""
        dates = (scan.session.date for scan in self.registration.scans)
        return [date - self.first_date if date and self.first_date else None for date in dates]

    @cached_property
    def dated_labels(self) -> list[str]:
        pairs = zip(self.labels, self.days, strict=True)
        return [label if day is None else f"{label} (day\N{NO-BREAK SPACE}{day:,})" for label, day in pairs]
