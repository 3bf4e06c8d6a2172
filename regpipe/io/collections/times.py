"""The day numbers of a collection's sessions and surgeries, from its directory names and its clinical table."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from regpipe.io.collections.layouts import ORDER_STEP_DAYS, SURGERY_OFFSET_DAYS, Layout
from regpipe.io.numbers import find_ambiguous_numbers, parse_number
from regpipe.io.tables import Row, read_table
from regpipe.io.validation import ValidationErrors

# A spreadsheet that subtracts an empty cell from a date gives the date's serial number, which is over 30,000.
_MAX_ABSOLUTE_DAYS = 20_000
_NOT_RECORDED = re.compile(r"\D*")  # as "NA" and "Not Available"


class CollectionTimes:
    """Without a `table`, only the days that the layout itself defines are known."""

    def __init__(self, layout: Layout, table: Path | None, sessions: Collection[str], errors: ValidationErrors) -> None:
        """`sessions` are those that any subject has, whose columns the table therefore needs."""
        self._layout, self._errors = layout, errors
        self._rows: dict[str, list[Row]] = defaultdict(list)
        day_columns = [column for session, column in layout.day_columns.items() if session in sessions]
        required = list(dict.fromkeys((layout.key_column, *day_columns, *(layout.rating_columns or ()))))
        rows = read_table(table, errors, required, list(layout.surgery_columns)) if table else []
        for row in rows:
            self._rows[row.cells[layout.key_column].casefold().removesuffix(".0")].append(row)
        for column in (*day_columns, *layout.surgery_columns):
            for index, cause in find_ambiguous_numbers([row.cells[column] for row in rows]).items():
                rows[index].reject(f"{column} {rows[index].cells[column]!r} {cause}")
        for column in list(layout.surgery_columns)[:1]:
            if rows and not any(row.cells[column] for row in rows):
                errors.add_warning(rows[0].path, f"has no values under {column!r}, so surgeries are unknown")

    def get_session_day(self, subject: str, session: str) -> float | None:
        if session == self._layout.baseline:
            return 0
        if column := self._layout.day_columns.get(session):
            days = set(self._read_days(self._get_rows(subject, session), column))
            return days.pop() if len(days) == 1 else None
        return self._parse_week(session)

    def list_surgery_days(self, subject: str) -> list[float]:
        rows, columns = self._get_rows(subject), self._layout.surgery_columns
        days = [sign * day for column, sign in columns.items() for day in self._read_days(rows, column)]
        ratings = self._read_ratings(rows)
        has_first_surgery = bool(days) or any(rating in ("preop", "postop") for _, rating in ratings[:1])
        if not has_first_surgery and self._layout.first_surgery_day is not None:
            days.append(self._layout.first_surgery_day)
        for (day, rating), (_, next_rating) in pairwise([*ratings, (math.inf, "")]):
            if rating == "postop":
                days.append(day - SURGERY_OFFSET_DAYS)
            elif rating == "preop" and next_rating not in ("preop", "postop"):
                days.append(day + SURGERY_OFFSET_DAYS)
        return sorted(set(days))

    def _get_rows(self, subject: str, session: str = "") -> list[Row]:
        return self._rows.get(self._layout.key.format(subject=subject, session=session).casefold(), [])

    def _parse_week(self, session: str) -> float | None:
        match = re.fullmatch(self._layout.session_pattern, session, re.IGNORECASE)
        if not match or "week" not in match.groupdict():
            return None
        return 7 * int(match["week"]) + ORDER_STEP_DAYS * int(match["order"] or 0)

    def _read_days(self, rows: Sequence[Row], column: str) -> Iterator[float]:
        """The published tables have invalid cells, so one only gives a warning."""
        for row in rows:
            if abs(days := parse_number(text := row.cells[column])) <= _MAX_ABSOLUTE_DAYS:
                yield days
            elif not _NOT_RECORDED.fullmatch(text):
                cause = f"{text!r} in row {row.number} is not a plausible number of days, and is ignored"
                self._errors.add_warning(row.path, f"{column}: {cause}")

    def _read_ratings(self, rows: Sequence[Row]) -> list[tuple[float, str]]:
        """The day and the rating of each rated session, in order, whether or not its images were downloaded."""
        if not self._layout.rating_columns:
            return []
        (session_column, rating_column), ratings = self._layout.rating_columns, set()
        for row in rows:
            rating = re.sub(r"[^a-z]", "", row.cells[rating_column].lower().partition("/")[0])  # as in Post-Op/PD
            if (day := self._parse_week(row.cells[session_column])) is not None:
                ratings.add((day, rating))
            elif rating in ("preop", "postop"):
                row.reject(f"{session_column} {row.cells[session_column]!r} is not the name of a session's directory")
        return sorted(ratings)
