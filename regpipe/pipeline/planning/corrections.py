"""Masks that the user corrected after a review."""

from collections.abc import Sequence
from pathlib import Path

from regpipe.data.cohort import SessionRecord, Subject
from regpipe.errors import InputError


def match_corrections(paths: Sequence[Path], subjects: Sequence[Subject]) -> dict[SessionRecord, dict[str, Path]]:
    """Corrected masks by session and kind. Each has the file name of the published mask that it replaces."""
    if not paths:  # planning then imports no image library
        return {}

    from regpipe.io.derivatives import SessionFiles, get_subject_directory

    masks = {
        SessionFiles(get_subject_directory(Path(), record.subject), record.session).get_mask_path(kind).name: (
            record,
            kind,
        )
        for subject in subjects
        for record in subject.records
        for kind in ("brain", "tumor")
    }
    corrections: dict[SessionRecord, dict[str, Path]] = {}
    for path in paths:
        if path.name not in masks:
            raise InputError(f"{path}: is not named as a mask of this cohort, such as {next(iter(masks))}")
        record, kind = masks[path.name]
        corrections.setdefault(record, {})[kind] = path
    return corrections
