"""3D Slicer's point lists: .mrk.json, and the older .fcsv."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from regpipe.errors import InputError
from regpipe.io.tables import Row
from regpipe.io.validation import ValidationErrors

MARKUPS_SUFFIXES = (".json", ".fcsv")

type _Point = tuple[str, list[float]]

_MAX_BYTES = 2**26
_TO_LPS = {"LPS": (1, 1, 1), "RAS": (-1, -1, 1)}
_MM_PER_UNIT = {"mm": 1, "um": 1e-3}
_FCSV_SYSTEMS = {"0": "RAS", "1": "LPS"}
_FCSV_LABEL_INDEX = 11
# Default labels start with the list's name, which Slicer makes unique in a scene: F-1 must pair with F_1-1.
_DEFAULT_LABEL = re.compile(r"^(F|MarkupsFiducial)_\d+(-\d+)$")


def read_markups(path: Path, errors: ValidationErrors, columns: Sequence[str]) -> list[Row]:
    """The placed points as rows, numbered from 1, whose `columns` are the name and the three LPS coordinates in mm."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"is over the limit of {_MAX_BYTES:,} bytes")
        text = path.read_text("utf-8-sig")
        points = list(_parse_fcsv(text) if path.suffix.lower() == ".fcsv" else _parse_json(text))
        if not points:
            raise InputError("has no point list with a placed point")
    except OSError as error:
        errors.add(path, f"cannot be read ({error.strerror})")
    except InputError as error:
        errors.add(path, str(error))
    except (ValueError, TypeError, LookupError, AttributeError, csv.Error) as error:
        errors.add(path, f"is not a valid 3D Slicer markups file ({type(error).__name__}: {error})")
    else:
        lines = ([_DEFAULT_LABEL.sub(r"\1\2", name), *map(str, point)] for name, point in points)
        return [Row(path, n, dict(zip(columns, line, strict=True)), errors) for n, line in enumerate(lines, 1)]
    return []


def _parse_json(text: str) -> Iterator[_Point]:
    for markup in json.loads(text)["markups"]:
        if markup["type"] != "Fiducial":  # the control points of lines, curves and boxes are not landmarks
            continue
        units = markup.get("coordinateUnits", "mm")
        unit = units if isinstance(units, str) else units[0]  # a coded entry: value, scheme and meaning
        for point in markup.get("controlPoints", ()):
            if point.get("positionStatus", "defined") == "defined":
                position = _convert_to_lps(point["position"], markup.get("coordinateSystem", "LPS"), unit)
                yield str(point.get("label", "")).strip(), position


def _parse_fcsv(text: str) -> Iterator[_Point]:
    lines = list(filter(str.strip, text.splitlines()))
    comments = (line.partition("=") for line in lines if line.startswith("#"))
    system = {key.strip("# "): value.strip() for key, _, value in comments}.get("CoordinateSystem", "RAS")
    for cells in csv.reader(line for line in lines if not line.startswith("#")):
        if "".join(cells[1:4]).strip():  # a point that is not placed has no coordinates
            yield cells[_FCSV_LABEL_INDEX].strip(), _convert_to_lps(cells[1:4], _FCSV_SYSTEMS.get(system, system), "mm")


def _convert_to_lps(position: Sequence[float | str], system: str, unit: str) -> list[float]:
    if system not in _TO_LPS or unit not in _MM_PER_UNIT:
        raise InputError(f"has coordinates in {system!r} and {unit!r}, but LPS or RAS, and mm or um, are needed")
    return [float(value) * sign * _MM_PER_UNIT[unit] for value, sign in zip(position, _TO_LPS[system], strict=True)]
