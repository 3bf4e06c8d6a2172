"""Deriving a samplesheet and a table of surgeries from a public collection."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from regpipe.data.contrasts import CONTRAST_NAMES, CONTRASTS, select_primary_contrast
from regpipe.io.collections.files import find_collection, find_table, list_session_files
from regpipe.io.collections.layouts import Layout
from regpipe.io.collections.times import CollectionTimes
from regpipe.io.tables import write_table
from regpipe.io.validation import ValidationErrors

type _Cells = dict[str, str]

_FILE_COLUMNS = (*CONTRASTS, "brain_mask", "tumor_mask")
_SESSION_COLUMNS = ("subject", "session", "date", *_FILE_COLUMNS, "label_scheme")
_SURGERY_COLUMNS = ("subject", "date")


@dataclass(frozen=True)
class Collection:
    """The rows of the two tables, with absolute paths.

    Attributes:
        date_error: Set if no subject has two dated sessions. `sessions` then includes those without a date.
    """

    name: str
    sessions: list[_Cells]
    surgeries: list[_Cells]
    date_error: str | None

    def write_tables(self, directory: Path, published_directory: Path) -> list[Path]:
        """Write the tables that `directory` lacks, with paths relative to `published_directory`, and list both.

        An existing table is kept, because the user may have edited it.
        """

        def format_cell(cells: _Cells, column: str) -> str:
            text = cells.get(column, "")
            return os.path.relpath(text, published_directory.resolve()) if text and column in _FILE_COLUMNS else text

        paths = [directory / name for name in _get_table_names(self.name)]
        for path, columns, rows in zip(
            paths, (_SESSION_COLUMNS, _SURGERY_COLUMNS), (self.sessions, self.surgeries), strict=True
        ):
            if not os.path.lexists(path):
                write_table(path, columns, ([format_cell(cells, column) for column in columns] for cells in rows))
        return paths


def read_collection(root: Path, errors: ValidationErrors) -> Collection | None:
    """None if `root` is no known collection, which adds an error."""
    root = root.resolve()
    if not (found := find_collection(root, errors)):
        return None
    layout, directories = found
    first_directory = min(min(paths.values()) for paths in directories.values())
    table = find_table(layout.table_glob, root, first_directory) if layout.table_glob else None
    times = CollectionTimes(layout, table, set().union(*directories.values()), errors)
    sessions = [
        {"subject": subject, "session": session, "date": _format_day(times.get_session_day(subject, session)), **files}
        for subject in sorted(directories)
        for session, files in sorted(list_session_files(layout, subject, directories[subject]).items())
    ]
    primary, date_error = select_primary_contrast(sessions), None
    date_counts = Counter((cells["subject"], cells["date"]) for cells in sessions if cells["date"] and primary in cells)
    has_dated_pair = len(date_counts) > len({subject for subject, _ in date_counts})
    is_undated = not has_dated_pair and not all(cells["date"] for cells in sessions)
    if is_undated:
        date_error = _explain_missing_dates(layout, table)
    elif layout.table_glob and not table:
        errors.add_warning(root, f"has no {layout.table_glob}, so later surgeries are unknown; add it, or --surgeries")

    def is_usable(cells: _Cells) -> bool:
        if primary not in cells:
            cause = f"has no {CONTRAST_NAMES[primary]}"
        elif not is_undated and (date_counts[cells["subject"], cells["date"]] != 1):
            cause = "has the same date as another session" if cells["date"] else "has no date in the clinical table"
        else:
            return True
        errors.add_warning(root, f"{cells['subject']}, session {cells['session']}, {cause}, and is excluded")
        return False

    sessions = list(filter(is_usable, sessions))
    surgeries = [
        {"subject": subject, "date": _format_day(day)}
        for subject in dict.fromkeys(cells["subject"] for cells in sessions)
        for day in times.list_surgery_days(subject)
    ]
    return Collection(layout.name, sessions, surgeries, date_error)


def _get_table_names(collection_name: str) -> tuple[str, str]:
    return f"{collection_name}_samplesheet.csv", f"{collection_name}_surgeries.csv"


def _format_day(day: float | None) -> str:
    return "" if day is None else f"{day:z.2f}".rstrip("0").removesuffix(".")


def _explain_missing_dates(layout: Layout, table: Path | None) -> str:
    if not layout.day_columns:
        cause = "which publishes no dates of its sessions with these images. Fill in"
    elif table:
        cause = f"but {table.name} gives no subject's sessions their dates. Fill in"
    else:
        cause = f"but lacks {layout.table_glob}, which has the sessions' dates. Add it to the directory, or fill in"
    samplesheet, surgeries = _get_table_names(layout.name)
    return (
        f"is {layout.name}, {cause} the date column of {samplesheet}, which `regpipe groups` writes beside --out and "
        f"`regpipe run` in --outdir. Then give that as --input, and {surgeries} as --surgeries"
    )
