"""Reading a cohort from its samplesheet, BIDS dataset or public collection, and its table of surgeries."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from regpipe.data.cohort import MAP_COLUMNS, Date, SessionRecord, Subject
from regpipe.data.contrasts import (
    CONTRAST_NAMES,
    CONTRASTS,
    PRIMARY_CONTRAST,
    SECONDARY_CONTRASTS,
    select_primary_contrast,
)
from regpipe.data.identifiers import to_bids_label
from regpipe.data.label_schemes import parse_label_scheme
from regpipe.data.options import DateOrder
from regpipe.data.quality import QualityIssue
from regpipe.errors import InputError
from regpipe.io.bids.dataset import is_bids_dataset, read_bids_dataset
from regpipe.io.collections.collection import read_collection
from regpipe.io.dates import read_dates
from regpipe.io.selection import split_selection
from regpipe.io.tables import Row, has_column, read_table
from regpipe.io.validation import ValidationErrors, describe_missing_file

REQUIRED_COLUMNS = ("subject", "session", "date")
FILE_COLUMNS = (*CONTRASTS, "brain_mask", "tumor_mask", "labels", "landmarks", *MAP_COLUMNS)
OPTIONAL_COLUMNS = (*FILE_COLUMNS, "label_scheme", "prescribed_dose")

type FileCheck = Callable[[Path], str | None]
"""Returns the error message for a file or DICOM directory, or None if it is usable."""

_ACCESS_MESSAGE = "no such file, or no permission to read it"
_NULL_VALUES = ("", "na", "n/a", "nan", "none", "null", "-")


def find_access_error(path: Path) -> str | None:
    return None if os.access(path, os.R_OK) else describe_access_error(path)


def describe_access_error(path: Path) -> str:
    return describe_missing_file(path) if path.is_symlink() and not path.exists() else _ACCESS_MESSAGE


def read_cohort(
    path: Path, surgeries: Path | None = None, date_order: DateOrder | None = None, check_file: FileCheck | None = None
) -> tuple[list[Subject], list[QualityIssue]]:
    """The subjects of a samplesheet or a directory, sorted, and any warnings. Only `check_file` opens images."""
    if surgeries and surgeries.resolve() == path.resolve():
        raise InputError(f"--surgeries: {surgeries} is the samplesheet; give a table with one row per surgery")
    is_bids = is_bids_dataset(path)
    with ValidationErrors() as errors:
        surgery_rows: list[Row] = []
        if is_bids:
            rows = read_bids_dataset(path, errors, OPTIONAL_COLUMNS)
        elif path.is_dir():
            rows, surgery_rows = _read_collection_rows(path, errors)
        else:
            rows = read_table(path, errors, REQUIRED_COLUMNS, OPTIONAL_COLUMNS)
        primary = _select_primary_column(path, rows, errors)
        subjects = _parse_subjects(rows, primary, date_order, check_file) if primary else {}
        _add_surgeries(subjects, surgery_rows, date_order, path)
        if surgeries:
            rows = read_table(surgeries, errors, ("subject", "date"), may_be_empty=True)
            for row in rows if is_bids else ():
                row.cells["subject"] = row.cells["subject"].removeprefix("sub-")
            _add_surgeries(subjects, rows, date_order, path)
    for subject in subjects.values():
        subject.records, subject.surgery_dates = sorted(subject.records), sorted(set(subject.surgery_dates))
    return [subjects[name] for name in sorted(subjects)], errors.issues


def write_derived_tables(path: Path, directory: Path, published_directory: Path) -> list[Path]:
    """If `path` is a public collection, call `Collection.write_tables`, even if `read_cohort` would reject it."""
    collection = read_collection(path, ValidationErrors()) if path.is_dir() and not is_bids_dataset(path) else None
    return collection.write_tables(directory, published_directory) if collection else []


def _read_collection_rows(root: Path, errors: ValidationErrors) -> tuple[list[Row], list[Row]]:
    """The rows of the sessions and of the surgeries."""
    collection = read_collection(root, errors)
    if collection and collection.date_error:
        errors.add(root, collection.date_error)
    if not collection or collection.date_error:
        return [], []
    sessions = [Row(root, 0, dict.fromkeys(OPTIONAL_COLUMNS, "") | cells, errors) for cells in collection.sessions]
    return sessions, [Row(root, 0, cells, errors) for cells in collection.surgeries]


def _select_primary_column(path: Path, rows: list[Row], errors: ValidationErrors) -> str | None:
    """The contrast that every row must have. None if no row has an image."""
    file_names = list(map(_get_file_names, rows))
    primary, has_match = select_primary_contrast(file_names), partial(has_column, path, required=REQUIRED_COLUMNS)
    if not any(primary in names for names in file_names):
        if rows:
            errors.add(path, f"has no column flair, nor any of {', '.join(SECONDARY_CONTRASTS)}, that names an image")
        return None
    if primary != PRIMARY_CONTRAST:
        if has_match("*flair*") and not has_match("flair"):
            errors.add(path, f"has no column flair, but a similar one; rename that, or remove it to use {primary}")
        errors.add_warning(path, f"has no FLAIR, so {CONTRAST_NAMES[primary]} is the primary contrast")
    return primary


def _parse_subjects(
    rows: list[Row], primary: str, date_order: DateOrder | None, check_file: FileCheck | None
) -> dict[str, Subject]:
    subjects: dict[str, Subject] = {}
    spellings: dict[str, str] = {}
    first_rows: dict[tuple[str, str], int] = {}
    for row, date in zip(rows, read_dates(rows, date_order), strict=True):
        name, session = row.get_identifier("subject"), row.get_identifier("session")
        paths, label_scheme, dose = _parse_paths(row, check_file), _parse_scheme_name(row), _parse_prescription(row)
        if primary not in paths:
            row.reject(f"{primary} is empty")
        if not name:
            continue
        if (spelling := spellings.setdefault(_to_directory_key(name), name)) != name:
            row.reject(f"subject {name!r} differs from {spelling!r} only in letter case, separators or a prefix")
        if session and (first := first_rows.setdefault((name, _to_directory_key(session)), row.number)) != row.number:
            row.reject(f"subject {name!r}, session {session!r} is a duplicate of row {first}")
        subject = subjects.setdefault(name, Subject(name))
        if date:
            _check_date_type(row, date, subject)
            _check_order_is_known(row, date, session, subject)
            subject.records.append(SessionRecord(name, date, session, paths, label_scheme, primary, dose))
    return subjects


def _to_directory_key(identifier: str) -> str:
    """Equal for identifiers that map to the same directory on a case-insensitive file system."""
    return to_bids_label(identifier).casefold() if identifier.isascii() else to_bids_label(identifier.casefold())


def _get_file_names(row: Row) -> dict[str, str]:
    return {column: row.cells[column] for column in FILE_COLUMNS if row.cells[column].lower() not in _NULL_VALUES}


def _parse_paths(row: Row, check_file: FileCheck | None) -> dict[str, Path]:
    names = _get_file_names(row)
    paths = {column: row.path.absolute().parent / name.replace("\\", "/") for column, name in names.items()}
    for column, path in paths.items():
        if check_file and (cause := check_file(split_selection(path)[0])):
            row.reject(f"{column} {names[column]!r}: {cause}")
    return paths


def _parse_scheme_name(row: Row) -> str | None:
    try:
        text = row.cells["label_scheme"]
        return None if text.lower() in _NULL_VALUES else parse_label_scheme(text).name
    except InputError as error:
        row.reject(str(error))
        return None


def _parse_prescription(row: Row) -> float | None:
    if row.cells.get("prescribed_dose", "").lower() in _NULL_VALUES:
        return None
    if (dose := row.get_number("prescribed_dose")) <= 0:
        row.reject(f"prescribed_dose {dose:g} is not positive")
    return dose


def _add_surgeries(subjects: dict[str, Subject], rows: list[Row], order: DateOrder | None, samplesheet: Path) -> None:
    for row, date in zip(rows, read_dates(rows, order), strict=True):
        name = row.get_identifier("subject")
        if name in subjects and date:
            _check_date_type(row, date, subjects[name])
            subjects[name].surgery_dates.append(date)
        elif name and subjects and name not in subjects:
            row.reject(f"subject {name!r} is unknown: it has no session in {samplesheet.name}")


def _check_order_is_known(row: Row, date: Date, session: str, subject: Subject) -> None:
    """The order decides which session growth is measured from, and labels do not show it."""
    if other := next((r.session for r in subject.records if r.date.is_tied_with(date) and r.session != session), None):
        row.reject(
            f"sessions {other!r} and {session!r} of subject {subject.identifier!r} have the same date, so their order "
            f"is ambiguous; give each its {'time of day' if date.is_calendar_date else 'fraction of a day'}"
        )


def _check_date_type(row: Row, date: Date, subject: Subject) -> None:
    if subject.records and (first := subject.records[0].date).is_calendar_date != date.is_calendar_date:
        row.reject(f"subject {subject.identifier!r} has both calendar dates and day numbers ({first} and {date})")
