"""Quality issues in the input, and tasks that failed."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Literal

from regpipe.core.progress import logger

Severity = Literal["warning", "error"]


@dataclass(frozen=True)
class QualityIssue:
    """The outcome of a failed check.

    Attributes:
        check: A short identifier of the check, such as "consistency".
        severity: An "error" excludes its session; with a "warning" the session is used.
        session: The affected session. None if the issue concerns a whole subject or cohort.
    """

    check: str
    message: str
    severity: Severity = "warning"
    session: str | None = None

    def __str__(self) -> str:
        return f"{self.session}: {self.message}" if self.session else self.message


def find_error(issues: Iterable[QualityIssue]) -> QualityIssue | None:
    """The first issue that excludes a session."""
    return next((issue for issue in issues if issue.severity == "error"), None)


def log_issues(issues: Iterable[QualityIssue], source: str | None = None) -> None:
    """Display issues on the console. `source` names their file or subject in place of their session."""
    for issue in issues:
        text = f"{source}: {issue.message}" if source else issue
        logger.warning("Excluded %s" if issue.severity == "error" else "%s", text)


@dataclass(frozen=True, order=True)
class Failure:
    """A row of failed.csv: a task without a result. Fields that do not apply are empty."""

    subject: str
    session: str
    group: str
    method: str
    reason: str


FAILURE_COLUMNS = tuple(field.name for field in fields(Failure))
