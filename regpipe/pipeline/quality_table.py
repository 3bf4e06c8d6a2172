"""A cohort's quality.csv: each session's status, failed checks and measured values."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from regpipe.data.quality import find_error
from regpipe.io.tables import write_table
from regpipe.pipeline.jobs import AlignJob

_COLUMNS = ("subject", "session", "status", "checks", "reason")


def write_quality_table(path: Path, subjects: Sequence[AlignJob]) -> None:
    """One row per session. Every value that was measured in any session has a column, in alphabetical order.

    The status is "excluded" after an error, "unused" if the session is in no group for another reason, and otherwise
    "warning" or "passed".
    """
    names = sorted({name for subject in subjects for values in subject.measurements.values() for name in values})
    write_table(path, (*_COLUMNS, *names), (row for subject in subjects for row in _generate_rows(subject, names)))


def _generate_rows(subject: AlignJob, names: Sequence[str]) -> Iterator[list[str]]:
    history, exclusions = subject.history, subject.build_grouping().excluded
    for record in history.records:
        issues = (*history.get_issues(record.session), *history.get_issues(None))
        status = "warning" if issues else "passed"
        if record in exclusions:
            status = "excluded" if find_error(issues) else "unused"
        checks = ";".join(dict.fromkeys(issue.check for issue in issues))
        values = subject.measurements.get(record.session, {})
        cells = (f"{values[name]:z.3f}" if name in values else "" for name in names)
        yield [subject.subject, record.session, status, checks, exclusions.get(record, ""), *cells]
