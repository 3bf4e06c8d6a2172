"""Validation errors in input tables, collected so that the user can fix them all at once."""

from pathlib import Path
from typing import Self

from regpipe.data.quality import QualityIssue
from regpipe.errors import InputError


class ValidationErrors:
    """A context that raises one `InputError` on exit if any error was added, sorted by file and row.

    Attributes:
        issues: Warnings, which raise nothing.
    """

    def __init__(self) -> None:
        self._errors: dict[Path, list[tuple[int, str]]] = {}
        self.issues: list[QualityIssue] = []

    def add(self, path: Path, cause: str, row_number: int = 0) -> None:
        location = f"{path}, row {row_number}" if row_number else path
        self._errors.setdefault(path, []).append((row_number, f"{location}: {cause}"))

    def add_warning(self, path: Path, cause: str) -> None:
        self.issues.append(QualityIssue("input", f"{path}: {cause}"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._errors and error_type is None:
            raise InputError("\n".join(line for errors in self._errors.values() for _, line in sorted(set(errors))))


def describe_missing_file(path: Path) -> str:
    """A dataset that git-annex manages has a link in place of each file that was not fetched."""
    return (
        "is a link to a missing file; in a DataLad dataset, run `datalad get`" if path.is_symlink() else "no such file"
    )
