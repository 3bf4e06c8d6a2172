"""Reading a BIDS dataset as samplesheet rows. No image is opened."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from regpipe.data.contrasts import CONTRAST_NAMES, CONTRASTS, select_primary_contrast
from regpipe.io.bids.contrasts import identify_contrast
from regpipe.io.bids.files import list_images
from regpipe.io.bids.masks import find_masks, list_mask_sources
from regpipe.io.tables import Row, read_table
from regpipe.io.validation import ValidationErrors

type _Candidates = dict[str, list[Path]]

# dcm2niix appends these to its copy of a series with uneven slice gaps or a tilt, and misplaces the original's slices.
_RESAMPLED = re.compile(r"(Tilt_)?Eq_\d+|Tilt_\d+")


def is_bids_dataset(root: Path) -> bool:
    return bool(_list_directories(root, "sub-*"))


def read_bids_dataset(root: Path, errors: ValidationErrors, columns: Sequence[str]) -> list[Row]:
    """A row with `columns` for each session that has the primary contrast. Its path and number locate the date."""
    root = root.absolute()
    images = {session: _find_images(session, errors) for session in _list_directories(root, "sub-*/ses-*")}
    if not any(images.values()):
        errors.add(root, "is not a BIDS dataset with a FLAIR, T1w or T2w image in sub-*/ses-*/anat/")
        return []
    primary, mask_sources, rows = select_primary_contrast(images.values()), list_mask_sources(root), []
    for subject in _list_directories(root, "sub-*"):
        session_rows = _read_acquisition_times(subject / f"{subject.name}_sessions.tsv", "session_id", errors)
        if not (sessions := _list_directories(subject, "ses-*")):
            errors.add_warning(subject, "has no sessions, and is excluded")
        for session in sessions:
            if primary not in images[session]:
                errors.add_warning(session, f"has no {CONTRAST_NAMES[primary]}, and is excluded")
                continue
            masks = find_masks(mask_sources, session.relative_to(root) / "anat", errors)
            files = _select_unique_files(images[session] | masks, primary, errors)
            if date_row := _find_date_row(session, images[session][primary][0], session_rows, errors):
                labels = {"subject": subject.name.removeprefix("sub-"), "session": session.name.removeprefix("ses-")}
                cells = dict.fromkeys(columns, "") | labels | files | {"date": date_row.cells["acq_time"]}
                rows.append(replace(date_row, cells=cells))
    return rows


def _list_directories(parent: Path, pattern: str) -> list[Path]:
    return sorted(path for path in parent.glob(pattern) if path.is_dir())


def _find_images(session: Path, errors: ValidationErrors) -> _Candidates:
    """The session's scans by contrast."""
    candidates: _Candidates = defaultdict(list)
    for image in list_images(session / "anat"):
        if not (contrast := identify_contrast(image, errors)):
            continue
        path, paths = image.path, candidates[contrast]
        if not image.remainder:
            paths.append(path)
        elif _RESAMPLED.fullmatch(image.remainder):
            original_name = path.name.replace(f"_{image.remainder}", "")
            paths[:] = [*(other for other in paths if other.name != original_name), path]
            errors.add_warning(path.parent, f"{path.name}, which dcm2niix resampled, is used for {original_name}")
        else:
            errors.add_warning(path.parent, f"{path.name} is not read as {contrast}: BIDS names end with their suffix")
    return {contrast: paths for contrast, paths in candidates.items() if paths}


def _select_unique_files(candidates: _Candidates, primary: str, errors: ValidationErrors) -> dict[str, str]:
    """Several candidates for a column are an error, except for a secondary contrast, which is dropped."""
    files = {}
    for column, paths in candidates.items():
        cause = f"has {len(paths)} candidates for {column} ({', '.join(path.name for path in paths)})"
        if len(paths) > 1 and column in CONTRASTS and column != primary:
            errors.add_warning(paths[0].parent, f"{cause}, so none is used")
            continue
        if len(paths) > 1:
            errors.add(paths[0].parent, f"{cause}; keep one, or name one in a samplesheet")
        files[column] = str(paths[0])
    return files


def _read_acquisition_times(path: Path, key: str, errors: ValidationErrors) -> dict[str, Row]:
    """The rows of an optional sessions.tsv or scans.tsv, by their `key` column."""
    rows: dict[str, Row] = {}
    for row in read_table(path, errors, (key,), ("acq_time",), may_be_empty=True) if os.path.lexists(path) else ():
        name = row.get_text(key).replace("\\", "/").removeprefix("ses-")
        if (first := rows.setdefault(name, row)) is not row and name:
            row.reject(f"{key} {row.cells[key]!r} is a duplicate of row {first.number}")
    return rows


def _find_date_row(session: Path, image: Path, session_rows: dict[str, Row], errors: ValidationErrors) -> Row | None:
    """The session's row in sessions.tsv, unless it has no acq_time or that of `image` in scans.tsv adds the time."""

    def get_time(row: Row | None) -> str:
        return row.cells["acq_time"] if row and row.cells["acq_time"].lower() != "n/a" else ""

    session_row = session_rows.get(session.name.removeprefix("ses-"))
    if ":" in get_time(session_row):
        return session_row
    scans = session / f"{session.parent.name}_{session.name}_scans.tsv"
    scan_rows = _read_acquisition_times(scans, "filename", errors)
    original_name = re.sub(rf"_({_RESAMPLED.pattern})(?=\.nii)", "", image.name)
    scan_row = scan_rows.get(f"anat/{image.name}") or scan_rows.get(f"anat/{original_name}")
    if get_time(scan_row) and get_time(scan_row).startswith(get_time(session_row)):
        return scan_row
    if get_time(session_row):
        return session_row
    if row := session_row or scan_row:
        row.reject(f"acq_time is n/a or missing, so {session.name} has no date")
    else:
        errors.add(session, f"has no date; give its acq_time in {session.parent.name}_sessions.tsv or {scans.name}")
    return None
