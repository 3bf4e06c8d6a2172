"""Landmark files: tables with BraTS-Reg's columns (Landmark, X, Y, Z, in LPS mm), and 3D Slicer's point lists."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from regpipe.io.images.itk import RAS_TO_LPS
from regpipe.io.markups import MARKUPS_SUFFIXES, read_markups
from regpipe.io.tables import read_table, write_table
from regpipe.io.validation import ValidationErrors

LANDMARK_COLUMNS = ("landmark", "x", "y", "z")


def read_landmarks(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Points in RAS mm, by name."""
    points: dict[str, np.ndarray] = {}
    read_rows = read_markups if Path(path).suffix.lower() in MARKUPS_SUFFIXES else read_table
    with ValidationErrors() as errors:
        for row in read_rows(Path(path), errors, LANDMARK_COLUMNS):
            name = re.sub(r"^(\d+)[.,]0+$", r"\1", row.get_identifier("landmark"))  # so that 1.0 pairs with 1
            if name and name in points:
                row.reject(f"landmark {name!r} is listed twice")
            points[name] = np.array([row.get_number(axis) for axis in "xyz"]) * RAS_TO_LPS
    return points


def write_landmarks(path: Path, points: dict[str, np.ndarray], other_columns: Sequence[Sequence[str]] = ()) -> None:
    """Write points that are given in RAS mm. Each of `other_columns` is a name followed by one cell per point."""
    rows = (
        [name, *np.round(point * RAS_TO_LPS, 4).tolist(), *(column[number] for column in other_columns)]
        for number, (name, point) in enumerate(points.items(), 1)
    )
    write_table(path, ("Landmark", "X", "Y", "Z", *(column[0] for column in other_columns)), rows)
