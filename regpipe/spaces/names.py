"""Resolving the names that --from and --to accept."""

import os
from pathlib import Path
from typing import Literal

from regpipe.errors import InputError
from regpipe.io.result import SavedResult, SavedScan

type SpaceName = str | int | os.PathLike[str]
type Space = SavedScan | Literal["mean", "icbm"]


def find_space(result: SavedResult, name: SpaceName) -> Space:
    """An int is a scan's number. Other names must be unambiguous, as `scan:2`, `session:2` and `space:mean` are."""
    text = f"scan:{name}" if isinstance(name, int) else os.fspath(name)
    spaces: list[Space] = ["mean", "icbm", *result.scans]
    matches = [s for s in spaces if text in _list_qualified_names(s)] or [s for s in spaces if _is_short_name(text, s)]
    if not matches:
        raise InputError(f"{text!r} is not a space of this result. Choose from {', '.join(map(_format_space, spaces))}")
    if len(matches) > 1:
        raise InputError(f"{text!r} matches more than one space. Write {' or '.join(map(_format_space, matches))}")
    return matches[0]


def _list_qualified_names(space: Space) -> list[str]:
    if isinstance(space, str):
        return [f"space:{space}"]
    return [f"scan:{space.number}", *([f"session:{space.session}"] if space.session else [])]


def _is_short_name(text: str, space: Space) -> bool:
    if isinstance(space, str):
        return text.casefold() == space
    return text in (str(space.number), space.session, space.image.name) or Path(text).resolve() == space.image.resolve()


def _format_space(space: Space) -> str:
    if isinstance(space, str):
        return f"space:{space}"
    return f"scan:{space.number} ({f'session {space.session}, ' if space.session else ''}{space.image.name})"
