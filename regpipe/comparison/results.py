"""Reading and validating the metrics and failures of one or more pipeline runs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from regpipe.comparison.metrics.definitions import Measure
from regpipe.data.quality import FAILURE_COLUMNS, Failure
from regpipe.errors import InputError
from regpipe.io.tables import Row, has_column, read_table, stream_rows
from regpipe.io.validation import ValidationErrors

MAX_MEASURES = 1000
_COLUMNS = ["subject", "group", "method", "metric", "label", "scan", "value"]
_RECORD = np.dtype([("row", "i4"), ("registration", "i4"), ("quantity", "i4"), ("value", "f8")])
_MISSING_VALUES = {"", "na", "nan", "n/a", "#n/a"}  # as R, pandas and spreadsheets save an empty cell

type Quantity = tuple[Measure, int]


@dataclass(frozen=True, eq=False)
class Results:
    """
    Attributes:
        values: By measure and scan number (0 for a whole group), rows of group, method and value (NaN if undefined).
        finished: The (group, method) pairs that have any row.
        subjects: By group, in sorted order. Includes the groups on which every method failed.
        failures: Without the registrations that another run finished.
        variants: By method, the distinct values of the `variant` column; "" for a row without one.
    """

    values: dict[Quantity, pd.DataFrame]
    finished: pd.MultiIndex
    subjects: pd.Series
    failures: list[Failure]
    variants: dict[str, set[str]]


def read_results(inputs: Sequence[Path]) -> Results:
    """Join results directories or their metrics.csv, each with the failed.csv beside it."""
    subjects: dict[str, str] = {}
    sources: dict[tuple[str, str], Path] = {}
    failures: dict[object, Failure] = {}
    tables, variants = defaultdict(list), defaultdict(set)
    for path in (path / "metrics.csv" if path.is_dir() else path for path in inputs):
        if not path.is_file():
            raise InputError(f"{path}: no such file; give a pipeline's results directory, or its metrics.csv")
        if path.with_name("result.json").exists():
            raise InputError(f"{path.parent}: holds one registration; compare needs the results of `regpipe run`")
        records, registrations, quantities, method_variants = _read_metrics(path)
        for method, variant in method_variants.itertuples(index=False):
            variants[method].add(variant)
        for number, subject, group, method in registrations.itertuples():
            if (first := subjects.setdefault(group, subject)) != subject:
                _reject(path, number, f"group {group} belongs to subject {subject!r} here, but to {first!r} before")
            if (group, method) in sources:
                advice = "to compare two runs of one method, rename it in a copy of one table"
                _reject(path, number, f"{method} on group {group} is also in {sources[group, method]}; {advice}")
        sources |= dict.fromkeys(zip(registrations.group, registrations.method, strict=True), path)
        for quantity, table in _split_by_quantity(path, records, registrations, quantities):
            tables[quantity].append(table)
        failures |= {(f.group, f.method) if f.group else f: f for f in _read_failures(path.with_name("failed.csv"))}
    unresolved = sorted(failure for key, failure in failures.items() if key not in sources)
    subjects = {failure.group: failure.subject for failure in reversed(unresolved) if failure.group} | subjects
    values = {quantity: pd.concat(parts, ignore_index=True) for quantity, parts in tables.items()}
    finished = pd.MultiIndex.from_tuples(list(sources), names=["group", "method"])
    return Results(values, finished, pd.Series(subjects, dtype=str).sort_index(), unresolved, dict(variants))


def _read_metrics(path: Path) -> tuple[pd.DataFrame, ...]:
    """A `_RECORD` per row, and the distinct registrations and quantities, to which it refers by their first row.

    The last table has the distinct pairs of method and variant.
    """
    registration_rows: dict[tuple[str, ...], int] = {}
    quantity_rows: dict[tuple[str, ...], int] = {}
    variant_rows: dict[tuple[str, ...], int] = {}
    separator_rows = {}
    columns = [*_COLUMNS, "variant"] if has_column(path, "variant", _COLUMNS) else _COLUMNS

    def encode_row(number: int, cells: tuple[str, ...]) -> tuple[int, int, int, float]:
        variant_rows.setdefault((cells[2], "".join(cells[7:])), number)
        if "." in (text := cells[6]) or "," in text:
            separator_rows["." if "." in text else ","] = number
        try:
            value = float(text.replace(",", ".") or "nan")
        except ValueError:
            value = math.inf
        value = _parse_cell(path, number, "value", text) if math.isinf(value) else value
        return (
            number,
            registration_rows.setdefault(cells[:3], number),
            quantity_rows.setdefault(cells[3:6], number),
            value,
        )

    def parse_keys(first_rows: dict[tuple[str, ...], int], columns: list[str]) -> pd.DataFrame:
        table = pd.DataFrame(list(first_rows), list(first_rows.values()), columns)
        for name, cells in table.items():
            table[name] = cells.map(
                {text: _parse_cell(path, n, name, text) for n, text in cells.drop_duplicates().items()}
            )
        return table

    records = pd.DataFrame(np.fromiter(starmap(encode_row, stream_rows(path, columns)), _RECORD))
    if len(separator_rows) > 1:  # 1,647 would be read as 1.647
        cause = f"the value has a comma, but that of row {separator_rows['.']} has a point"
        _reject(path, separator_rows[","], f"{cause}; save the numbers without thousands separators")
    return (
        records,
        parse_keys(registration_rows, _COLUMNS[:3]),
        parse_keys(quantity_rows, _COLUMNS[3:6]),
        parse_keys(variant_rows, ["method", "variant"]),
    )


def _parse_cell(path: Path, number: int, column: str, text: str) -> Any:
    """An invalid cell raises at once, because the same error is usually in thousands of rows."""
    if column in (*_COLUMNS[4:], "variant") and text.strip().casefold() in _MISSING_VALUES:
        return {"label": "", "scan": 0, "value": math.nan, "variant": ""}[column]
    with ValidationErrors() as errors:
        row = Row(path, number, {column: text.strip()}, errors)
        value = row.get_number(column) if column in ("scan", "value") else row.get_identifier(column)
    if column == "scan" and value not in range(1, 10_000):
        _reject(path, number, f"scan {text.strip()!r} is not a scan's number")
    return str(value).casefold() if column == "metric" else value


def _split_by_quantity(
    path: Path, records: pd.DataFrame, registrations: pd.DataFrame, quantities: pd.DataFrame
) -> Iterator[tuple[Quantity, pd.DataFrame]]:
    if len(excess_rows := quantities.drop_duplicates(["metric", "label"]).index[MAX_MEASURES:]):
        _reject(path, excess_rows[0], f"is past the limit of {MAX_MEASURES} different metrics and labels")
    keys = registrations[["group", "method"]].astype("category")
    labels = quantities.label.where(quantities.scan == 0, "")  # a scan's volumes are identified by metric alone
    for (metric, label, scan), spellings in quantities.groupby(["metric", labels, "scan"]):
        rows, measure = (
            records[records.quantity.isin(spellings.index)].join(keys, "registration"),
            Measure(metric, label),
        )
        if not scan and len(repeated := rows[rows.duplicated(["group", "method"])]):
            row = repeated.iloc[0]
            _reject(path, row.row, f"{measure.column} of {row.method} on group {row.group} is listed twice")
        yield (measure, int(scan)), rows[["group", "method", "value"]].reset_index(drop=True)


def _reject(path: Path, row_number: int, cause: str) -> NoReturn:
    raise InputError(f"{path}, row {row_number}: {cause}")


def _read_failures(path: Path) -> list[Failure]:
    if not path.is_file():
        return []
    with ValidationErrors() as errors:
        rows = read_table(path, errors, ("subject", "group", "method"), ("session", "reason"), may_be_empty=True)
        keys = [{name: row.cells[name] and row.get_identifier(name) for name in FAILURE_COLUMNS[:4]} for row in rows]
    return [Failure(**key, reason=row.cells["reason"]) for key, row in zip(keys, rows, strict=True)]
