"""Recognizing a collection by its file names, and listing each session's files. No image is opened."""

import fnmatch
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from regpipe.io.collections.layouts import LAYOUTS, Layout
from regpipe.io.validation import ValidationErrors

type SessionDirectories = dict[str, dict[str, Path]]
"""By subject and session, the directory to which the layout's templates are relative."""

_MAX_DEPTH = 3  # of the directories in which archives and download clients wrap a collection


def find_collection(root: Path, errors: ValidationErrors) -> tuple[Layout, SessionDirectories] | None:
    """The collection that is nearest to `root`, if there is exactly one."""
    for depth in range(_MAX_DEPTH + 1):
        found = [(layout, sessions) for layout in LAYOUTS if (sessions := _find_sessions(layout, root, depth, errors))]
        if len(found) > 1:
            errors.add(root, f"has {' and '.join(layout.name for layout, _ in found)}; give the directory of one")
            return None
        if found:
            return found[0]
    names = ", ".join(layout.name for layout in LAYOUTS)
    errors.add(root, f"is a directory, but not a BIDS dataset with sub-*/ses-*/anat/, nor a download of {names}")
    return None


def list_session_files(layout: Layout, subject: str, directories: Mapping[str, Path]) -> dict[str, dict[str, str]]:
    """The file columns and the label_scheme of each of a subject's sessions.

    All get the same kind of tumor mask, since a change of segmenter would be measured as growth.
    """

    def find_images(template: str) -> dict[str, str]:
        stems = {s: directory / template.format(subject=subject, session=s) for s, directory in directories.items()}
        paths = ((s, f"{stem}{extension}") for s, stem in stems.items() for extension in (".nii", ".nii.gz"))
        return {session: path for session, path in paths if os.path.lexists(path)}

    template = max(layout.tumor_masks, key=lambda template: len(find_images(template)))
    columns = {column: find_images(layout.prefix + name) for column, name in layout.images.items()}
    columns["tumor_mask"] = find_images(template)
    columns["label_scheme"] = dict.fromkeys(columns["tumor_mask"], layout.tumor_masks[template])
    return {s: {column: cells[s] for column, cells in columns.items() if s in cells} for s in directories}


def find_table(name_glob: str, root: Path, directory: Path) -> Path | None:
    """The latest clinical table in or above the images' `directory`, beside `root`, or in a subdirectory of `root`."""
    ancestors = [path for path in (directory, *directory.parents) if path.is_relative_to(root)]
    for candidate in (*ancestors, root.parent, *sorted(root.glob("*/"))):
        if tables := list(candidate.glob(name_glob, case_sensitive=False)):
            return max(tables)
    return None


def _find_sessions(layout: Layout, root: Path, depth: int, errors: ValidationErrors) -> SessionDirectories:
    sessions: SessionDirectories = {}
    for directory, subject, session in sorted(set(_match_files(layout, root, depth))):
        if (first := sessions.setdefault(subject, {}).setdefault(session, directory)) != directory:
            errors.add(directory, f"has {subject}, session {session}, as does {first}; give one of the two directories")
    return sessions


def _match_files(layout: Layout, root: Path, depth: int) -> Iterator[tuple[Path, str, str]]:
    """The directory, subject and session of each image that has the layout's prefix at this `depth` below `root`."""
    pattern = re.escape(layout.prefix)
    subject_pattern = re.sub(r"\\[Zz]$", "", fnmatch.translate(layout.subject_glob))
    for name, group in (("subject", subject_pattern), ("session", layout.session_pattern)):
        first, _, rest = pattern.partition(placeholder := re.escape(f"{{{name}}}"))
        pattern = f"{first}(?P<{name}>{group}){rest.replace(placeholder, f'(?P={name})')}"
    for path in root.glob("*/" * depth + layout.prefix.format(subject=layout.subject_glob, session="*") + "*.nii*"):
        directory = root.joinpath(*path.relative_to(root).parts[:depth])
        if match := re.match(pattern, path.relative_to(directory).as_posix()):
            yield directory, match["subject"], match["session"]
