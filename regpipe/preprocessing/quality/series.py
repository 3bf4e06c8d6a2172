"""A subject's sessions, while the checks between them add issues and exclude some."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from regpipe.data.quality import Severity, find_error
from regpipe.data.session import Session

SCREENING_CHECKS = ("consistency", "duplicate", "mirrored", "scale", "tumor_mask")
"""The checks whose errors are warnings without `Options.screening`."""


class CheckedSeries:
    """The methods take positions in `usable`, which changes only in `select_usable`."""

    def __init__(self, sessions: Sequence[Session], screening: bool) -> None:
        self.sessions, self._screening, self._indices = list(sessions), screening, list(range(len(sessions)))

    @property
    def usable(self) -> list[Session]:
        return [self.sessions[index] for index in self._indices]

    @property
    def names(self) -> list[str]:
        """How messages refer to the usable sessions."""
        return [self.sessions[index].label or f"scan {index + 1}" for index in self._indices]

    def select_usable(self) -> list[Session]:
        """Drop the sessions that have an error from `usable`."""
        self._indices = [index for index in self._indices if not find_error(self.sessions[index].issues)]
        return self.usable

    def add_issues(self, check: str, causes: Mapping[int, str], severity: Severity = "error") -> bool:
        """Add each issue unless the session has one like it, and return whether a session is excluded."""
        severity = "warning" if check in SCREENING_CHECKS and not self._screening else severity
        for position, cause in causes.items():
            session = self.usable[position]
            if all((issue.check, issue.severity) != (check, severity) for issue in session.issues):
                self.sessions[self._indices[position]] = session.add_issue(check, cause, severity)
        return bool(causes) and severity == "error"

    def add_measurements(self, name: str, values: Mapping[int, float] | Iterable[float]) -> None:
        for position, value in values.items() if isinstance(values, Mapping) else enumerate(values):
            self.sessions[self._indices[position]] = self.usable[position].add_measurements(**{name: value})

    def set_spacing_factors(self, position: int, factors: tuple[float, ...]) -> None:
        self.sessions[self._indices[position]] = replace(self.usable[position], spacing_factors=factors)
