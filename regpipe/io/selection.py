"""Selecting structures of a file by a suffix of its path, as in `plan.dcm::GTV` or `seg.nrrd::Edema::Core`."""

from collections.abc import Sequence
from pathlib import Path

SEPARATOR = "::"


def split_selection(path: Path) -> tuple[Path, tuple[str, ...]]:
    """The file, and the names or numbers of the selected structures. The file system is not accessed."""
    file, *names = str(path).split(SEPARATOR)
    return Path(file), tuple(name.strip() for name in names)


def join_selection(path: Path, names: Sequence[str]) -> Path:
    return Path(SEPARATOR.join([str(path), *names]))
