"""A result's tables as pandas DataFrames. Only Python callers import this, because pandas loads slowly."""

import pandas as pd

from regpipe.comparison.metrics.group import Metric
from regpipe.errors import InputError
from regpipe.growth.study.tables import TABLE_COLUMNS
from regpipe.growth.table import GROWTH_COLUMNS, build_growth_rows
from regpipe.io.result import TABLE_NAMES
from regpipe.report.section import Section

_TEXT_COLUMNS = (
    *("session", "first_session", "later_session", "metric", "label", "csf_source", "label_scheme", "compartment"),
    "not_detectable",
    *("event", "parents", "map", "recurrence_class", "rano_category_research_use", "flags"),
)


def build_data_frame(section: Section, name: str) -> pd.DataFrame:
    """The values of `name`.csv. An empty cell is NaN, or "" in a text column, and a session such as 007 stays text."""
    if name not in TABLE_NAMES:
        raise InputError(f"table {name!r} is unknown: choose among {', '.join(TABLE_NAMES)}")
    if name == "metrics":
        rows = [["" if cell is None else str(cell) for cell in metric.to_row()] for metric in section.metrics]
        frame = pd.DataFrame(rows, columns=Metric._fields)
    elif name == "growth":
        frame = pd.DataFrame(build_growth_rows(section.registration, section.growths), columns=GROWTH_COLUMNS)
    else:
        frame = pd.DataFrame(section.tables.get(name, []), columns=TABLE_COLUMNS[name])
    for column in frame.columns.difference(_TEXT_COLUMNS):
        frame[column] = _convert_cells(frame[column])
    return frame


def _convert_cells(cells: pd.Series) -> pd.Series:
    if cells.isin(("True", "False")).any():
        return cells.map({"True": True, "False": False})
    return pd.to_numeric(cells)
