"""Reading CSV, TSV and xlsx tables as spreadsheets save them, and writing CSV and TSV."""

import csv
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from regpipe.io.numbers import parse_number
from regpipe.io.outputs import write_atomically
from regpipe.io.validation import ValidationErrors, describe_missing_file

type _NumberedRows = Iterator[tuple[int, list[str]]]

_DELIMITERS = ",;\t"
_HEADER_SEARCH_ROWS = 50
_MAX_WORKSHEET_ROWS = 2**20
_UNICODE_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u3000]")  # invisible differences between identifiers
_FORMULA = re.compile(r"[=@]|[+-](?!\d+$)")


@dataclass(frozen=True)
class Row:
    """One row's cells by column. For an invalid cell, the getters add to `errors` and return "" or NaN."""

    path: Path
    number: int
    cells: dict[str, str]
    errors: ValidationErrors

    def reject(self, cause: str) -> None:
        self.errors.add(self.path, cause, self.number)

    def get_text(self, column: str) -> str:
        """A cell that must not be empty."""
        if not self.cells[column]:
            self.reject(f"{column} is empty")
        return self.cells[column]

    def get_identifier(self, column: str) -> str:
        """Text that is safe to write into another table."""
        text = _UNICODE_SPACES.sub(" ", unicodedata.normalize("NFC", self.get_text(column)))
        if any(unicodedata.category(character) in ("Cc", "Cf") for character in text):
            self.reject(f"{column} {text!r} contains a line break or an invisible character")
        elif _FORMULA.match(text):
            self.reject(f"{column} {text!r} starts with {text[0]!r}, which spreadsheets interpret as a formula")
        else:
            return text
        return ""

    def get_number(self, column: str) -> float:
        """A finite number, with a decimal point or comma."""
        value = parse_number(text := self.get_text(column))
        if text and not math.isfinite(value):
            self.reject(f"{column} {text!r} is not a number")
        return value


class _TableError(Exception):
    """An error that concerns the entire file."""


def read_table(
    path: Path,
    errors: ValidationErrors,
    required: Sequence[str],
    optional: Sequence[str] = (),
    may_be_empty: bool = False,
) -> list[Row]:
    """The rows below the header of a CSV, TSV or xlsx file. Other columns are ignored.

    The names of columns match in any case and spacing, and a * in one stands for any text.
    """
    rows = []
    try:
        with _open_table(path, required, optional, partial(errors.add, path)) as (names, lines):
            header = _match_columns(names, columns := (*required, *optional))
            absent = [name for name in optional if name not in header]
            for name in header:
                if name not in columns and (similar := get_close_matches(name, absent, n=1, cutoff=0.8)):
                    errors.add_warning(path, f"the column {name!r} is ignored; did you mean {similar[0]}?")
            for number, line in lines:
                if "".join(line).strip():
                    cells = dict(zip(header, map(str.strip, line), strict=False))
                    cells = {name: cells.get(name, "") for name in columns}
                    rows.append(Row(path, number, cells, errors))
    except _TableError as error:
        errors.add(path, str(error))
        return []
    if not rows and not may_be_empty:
        errors.add(path, "has no rows to read below its header")
    return rows


def stream_rows(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yield each row's number and its unstripped cells in two or more `columns`. Raises at the first error."""

    def reject(cause: str, number: int = 0) -> None:
        with ValidationErrors() as errors:
            errors.add(path, cause, number)

    try:
        with _open_table(path, columns, (), reject) as (names, lines):
            select_cells = itemgetter(*map(list(map(_normalize_column_name, names)).index, columns))
            for number, line in lines:
                yield number, select_cells(line)
    except _TableError as error:
        reject(str(error))


def read_other_columns(path: Path, required: Sequence[str]) -> list[tuple[str, ...]]:
    """Each column that `read_table` ignored in a valid table, as its name followed by one cell per row."""
    with _open_table(path, required, (), lambda *_: None) as (names, lines):
        indices = [index for index, name in enumerate(names) if _normalize_column_name(name) not in required]
        rows = [names, *(line for _, line in lines if "".join(line).strip())]
    return [column for index in indices if any(column := tuple(row[index] for row in rows))]


def has_header(path: Path, columns: Sequence[str]) -> bool:
    """Whether `path` is a CSV file with exactly the header that `write_table` gives these `columns`, or is empty."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(header := f"{','.join(columns)}\n".encode())) in (header, b"")


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",", lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(rows)


@contextmanager
def _open_table(
    path: Path, required: Sequence[str], optional: Sequence[str], reject: Callable[[str, int], None]
) -> Iterator[tuple[list[str], _NumberedRows]]:
    """A table's header as written, and its rows. `reject` receives an invalid row's error and number."""
    try:
        lines = (
            _read_workbook(path, required, optional) if path.suffix.lower() == ".xlsx" else _read_text(path, required)
        )
        first_lines = list(islice(lines, _HEADER_SEARCH_ROWS))
        if not any(map(any, first_lines)):
            raise _TableError("the file is empty")
        scores = [_score_table([line], required) for line in first_lines]
        header_index = scores.index(max(scores))
        header = first_lines[header_index]
        _check_header(_match_columns(header, (*required, *optional)), required, optional)
        rows = enumerate(chain(first_lines[header_index + 1 :], lines), header_index + 2)
        yield header, _pad_rows(rows, len(header), reject)
    except FileNotFoundError:
        raise _TableError(describe_missing_file(path)) from None
    except OSError as error:
        raise _TableError(f"cannot be read ({error.strerror or error})") from None
    except UnicodeDecodeError:
        raise _TableError("is not UTF-8 text; save it as CSV UTF-8 or as xlsx") from None
    except csv.Error as error:
        raise _TableError(f"has a quote that is not closed, or is not a table ({error})") from None


def has_column(path: Path, name: str, required: Sequence[str]) -> bool:
    """Whether a table with the `required` columns has this one too. False if the table is invalid."""
    try:
        with _open_table(path, required, (), lambda *_: None) as (header, _):
            return name in _match_columns(header, [name])
    except _TableError:
        return False


def _pad_rows(lines: _NumberedRows, width: int, reject: Callable[[str, int], None]) -> _NumberedRows:
    """The rows that are not empty, each with at least `width` cells."""
    for number, cells in lines:
        if len(cells) > width and "".join(cells[width:]).strip():
            reject("has more cells than the header; put quotes around a cell with a separator", number)
        elif any(cells):
            yield number, cells if len(cells) >= width else cells + [""] * width


def _read_text(path: Path, required: Sequence[str]) -> Iterator[list[str]]:
    """The rows of a text file, parsed with the delimiter that yields the most `required` columns."""
    parse_csv = partial(csv.reader, skipinitialspace=True)
    with path.open(encoding="utf-8-sig") as file:
        first_lines = list(islice(file, _HEADER_SEARCH_ROWS))
        delimiter = max(_DELIMITERS, key=lambda char: _score_table(parse_csv(first_lines, delimiter=char), required))
        # Without strict, an unclosed quote would absorb the rows below it.
        yield from parse_csv(chain(first_lines, file), delimiter=delimiter, strict=True)


def _read_workbook(path: Path, required: Sequence[str], optional: Sequence[str]) -> Iterator[list[str]]:
    """The rows of the worksheet whose header has the most `required` columns, streamed and cut to its width."""
    import zlib
    from zipfile import BadZipFile

    from openpyxl import load_workbook

    try:
        # Without read_only, openpyxl allocates every cell up to the last one, and every cell of a merged range.
        with closing(load_workbook(path, read_only=True, data_only=True)) as workbook:
            first_lines = [list(_read_worksheet(sheet, _HEADER_SEARCH_ROWS)) for sheet in workbook.worksheets]
            scores = [(_score_table(lines, required), _score_table(lines, optional) > 0) for lines in first_lines]
            if max(scores)[0] == len(required) and scores.count(max(scores)) > 1:
                columns = ", ".join(required)
                raise _TableError(f"has several worksheets with the columns {columns}; save each in its own file")
            sheet = workbook.worksheets[scores.index(max(scores))]
            width = max(map(len, _read_worksheet(sheet, _HEADER_SEARCH_ROWS)), default=0)
            for cells in _read_worksheet(sheet, _MAX_WORKSHEET_ROWS, width):
                yield cells and cells + [""] * (width - len(cells))
    except (BadZipFile, LookupError, SyntaxError, ValueError, zlib.error):
        raise _TableError("is damaged, or is not an xlsx workbook") from None


def _read_worksheet(sheet: Any, row_count: int, width: int | None = None) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # each row then ends at its own last cell
    return (list(map(_format_cell, row[:width])) for row in islice(sheet.iter_rows(), row_count))


def _format_cell(cell: Any) -> str:
    if isinstance(cell.value, int) and set(cell.number_format) == {"0"}:  # 7, displayed as 007
        return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else str(cell.value)


def _normalize_column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", cell).strip().casefold())


def _match_columns(cells: Sequence[str], columns: Sequence[str]) -> list[str]:
    """For each cell of a header, the one of `columns` that it names, or else its normalized text."""
    patterns = {column: _normalize_column_name(column) for column in columns}
    return [
        next((column for column, pattern in patterns.items() if fnmatchcase(name, pattern)), name)
        for name in map(_normalize_column_name, cells)
    ]


def _score_table(lines: Iterable[list[str]], required: Sequence[str]) -> int:
    """The number of `required` columns in the best candidate for the header."""
    headers = (set(_match_columns(line, required)) for line in islice(lines, _HEADER_SEARCH_ROWS))
    return max((len(header.intersection(required)) for header in headers), default=0)


def _check_header(header: list[str], required: Sequence[str], optional: Sequence[str]) -> None:
    if missing := [name for name in required if name not in header]:
        raise _TableError(f"has no column {', '.join(missing)}; the header needs {', '.join(required)}")
    if repeated := [name for name in (*required, *optional) if header.count(name) > 1]:
        raise _TableError(f"has more than one column {', '.join(repeated)}")
