"""The cells of a page's tables, from the rows of the CSV files."""

from collections.abc import Mapping
from typing import NamedTuple

from regpipe.growth.flags import INVALIDATED_FIGURES
from regpipe.growth.measure import get_bound_names
from regpipe.report.page import format_number

type Row = Mapping[str, str]
"""A row of a CSV file, by column."""

_SIGNED_WORDS = {"change", "expansion", "net", "swelling", "rate", "velocity"}


class Cell(NamedTuple):
    """`value` is for sorting. `remarks` stand below `text`, and `flags` are the checks that affect it."""

    text: str
    value: float | None = None
    remarks: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()


class Table(NamedTuple):
    """`name` is that of the CSV file, `headings` have a name and a unit, and a row's first cell is its header."""

    name: str
    title: str
    headings: list[tuple[str, str]]
    rows: list[list[Cell]]


def parse_number(row: Row, column: str) -> float | None:
    return float(text) if (text := row.get(column)) else None


def parse_interval(row: Row, column: str) -> tuple[float, float] | None:
    """The 95% interval of the figure in `column`, if it has one."""
    low, high = (parse_number(row, bound) for bound in get_bound_names(column))
    return None if low is None or high is None else (low, high)


def parse_flags(row: Row) -> tuple[str, ...]:
    return tuple(filter(None, row["flags"].split(";")))


def build_cell(row: Row, column: str, decimals: int = 1) -> Cell:
    """A figure with its interval, or a dash with the flags that invalidate it."""
    if (value := parse_number(row, column)) is None:
        figure = "shifts_mm" if column.startswith("shift_") else "tumor_ml" if column == "volume_ml" else column
        return Cell(format_number(None), flags=tuple(f for f in parse_flags(row) if figure in INVALIDATED_FIGURES[f]))
    spec, remarks = f"{'+' if _SIGNED_WORDS.intersection(column.split('_')) else ''}z,.{decimals}f", []
    text = format_number(value, spec)
    if interval := parse_interval(row, column):
        if column == "midline_shift_mm" and value < 0:
            interval = -interval[1], -interval[0]
        remarks.append(" to ".join(format_number(bound, spec) for bound in interval))
    if column in row.get("not_detectable", "").split(";"):
        remarks.append("not detectable")
    if column == "midline_shift_mm" and round(value, decimals):
        text, value = f"{format_number(abs(value), spec)} {'right' if value > 0 else 'left'}", abs(value)
    return Cell(text, value, tuple(remarks))
