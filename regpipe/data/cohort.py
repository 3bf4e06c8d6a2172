"""A cohort's subjects and sessions, before any image is read."""

import datetime
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from regpipe.data.contrasts import PRIMARY_CONTRAST
from regpipe.data.quality import QualityIssue

MAP_COLUMNS = ("regions", "dose", "target")
"""The samplesheet columns of the maps that the tumor is compared with, each in the space of its session."""
BUILT_IN_SOURCE = "built-in"
"""How the source of a mask or label map starts if regpipe computed it."""


@dataclass(frozen=True, order=True)
class Date:
    """A calendar date as its ordinal, or a day number as it was written, which may have a fraction.

    Attributes:
        seconds: A calendar date's time of day, less any UTC offset, which only orders events on that date. 0 means
            unknown, because spreadsheets and anonymizers write midnight for a date without a time.
    """

    number: int | float
    is_calendar_date: bool = False
    seconds: float = 0

    def __str__(self) -> str:
        if self.is_calendar_date:
            return datetime.date.fromordinal(int(self.number)).isoformat()
        text = str(self.number)
        return f"{text}0" if len(text.partition(".")[2]) == 3 else text  # 1.125 could be read back as 1125

    def __sub__(self, other: Self) -> int | float:
        """The days since `other`: an integer, unless a day number has a fraction."""
        return round(self.number - other.number, 6)

    def is_tied_with(self, other: Self) -> bool:
        """Whether the order of the two is unknown."""
        return self.number == other.number and (self.seconds == other.seconds or not (self.seconds and other.seconds))


@dataclass(frozen=True, order=True)
class SessionRecord:
    """One row of the samplesheet. `paths` has an absolute path for each file column that is filled in."""

    subject: str
    date: Date
    session: str
    paths: dict[str, Path] = field(default_factory=dict, compare=False)
    label_scheme: str | None = field(default=None, compare=False)
    primary_column: str = field(default=PRIMARY_CONTRAST, compare=False)
    prescribed_dose: float | None = field(default=None, compare=False)


@dataclass
class Subject:
    """One subject's sessions and surgeries, each in date order, and the quality issues found so far."""

    identifier: str
    records: list[SessionRecord] = field(default_factory=list)
    surgery_dates: list[Date] = field(default_factory=list)
    issues: list[QualityIssue] = field(default_factory=list)

    def add_issues(self, issues: Iterable[QualityIssue]) -> Self:
        """A copy that also has `issues`, each once."""
        return replace(self, issues=list(dict.fromkeys([*self.issues, *issues])))

    def get_issues(self, session: str | None) -> tuple[QualityIssue, ...]:
        """The issues of one session, or for None those of the subject as a whole."""
        return tuple(issue for issue in self.issues if issue.session == session)
