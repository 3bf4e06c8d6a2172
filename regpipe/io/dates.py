"""Parsing a column of calendar dates or day numbers."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, time, timedelta
from itertools import groupby

from regpipe.data.cohort import Date
from regpipe.data.options import DateOrder
from regpipe.errors import InputError
from regpipe.io.numbers import find_ambiguous_numbers, normalize_number
from regpipe.io.tables import Row

# The formats apply after `_normalize_separators`.
_UNAMBIGUOUS_FORMATS = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d%b%Y", "%d %b %y")
_ORDERED_FORMATS = {DateOrder.DAY_FIRST: "%d %m", DateOrder.MONTH_FIRST: "%m %d"}
_YEARS = range(1800, 2200)  # anonymized dates are shifted to 1925 or earlier
# Eight digits are a DICOM date.
_DAY_NUMBER = re.compile(r"[+-]?(\d{1,6}(\.\d+)?|\d(\.\d+)?[eE](\+?0?[0-5]|-\d\d?))")
_MONTH_AND_YEAR = re.compile(r"(0?[1-9]|1[0-2])\.(19|20)\d\d")
_SHORT_YEAR = re.compile(r"\d\d? \d\d? \d\d")
_YEAR_LAST = re.compile(r"\d\d? \d\d? \d+")
_MONTH, _DAY = "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_SIX_DIGIT_DATE = re.compile(rf"\d\d{_MONTH}{_DAY}|({_DAY}{_MONTH}|{_MONTH}{_DAY})\d\d")
_TIME_OF_DAY = re.compile(
    r"(?:[T\s]+(?P<clock>\d\d?:\d\d(?::\d\d)?)|(?<=\d{8})[T\s]?(?P<digits>\d{6}))(?P<fraction>[.,]\d+)?"
    r"\s*(?:(?P<half>[AP])\.?M\b\.?)?[^\d+-]*(?P<offset>[+-]\d\d(?::?\d\d)?)?\D*$",
    re.IGNORECASE,
)
_DATE_CELL = re.compile(r"[\d-]{10} [\d:.]{8,}")  # as str() formats a workbook's datetime
_IGNORED_LETTERS = re.compile(r"(?<=\d)(st|nd|rd|th)\b|(?<=sep)t\b", re.IGNORECASE)  # 1st Sept
_ORDER_HINT = "give --date_order day-first or --date_order month-first"


def read_dates(rows: Sequence[Row], order: DateOrder | None = None) -> list[Date | None]:
    """Each row's `date`, or None where it is rejected.

    Without `order`, the order is inferred per file, because two tables may come from different systems.
    """
    all_dates: list[Date | None] = []
    for path, group in groupby(rows, lambda row: row.path):
        file_rows = list(group)
        texts = [row.get_text("date") for row in file_rows]
        dates, errors = _parse_column(texts, order, _ORDER_HINT)
        if path.suffix.lower() == ".xlsx":
            errors |= _find_swapped_dates(texts, dates)
        for index, cause in errors.items():
            file_rows[index].reject(f"date {texts[index]!r} {cause}")
        all_dates += dates
    return all_dates


def parse_dates(values: Sequence[object], order: DateOrder | None = None, name: str = "--dates") -> list[Date]:
    """One subject's dates or day numbers, in any format that `read_dates` accepts. Errors start with `name`."""
    texts = [str(Date(value) if isinstance(value, float) else value).strip() for value in values]
    dates, errors = _parse_column(texts, order, "write it as 2021-03-25")
    errors |= {index: "is empty" for index, text in enumerate(texts) if not text}
    if errors:
        raise InputError("\n".join(f"{name}: {texts[index]!r} {cause}" for index, cause in sorted(errors.items())))
    if len({date.is_calendar_date for date in dates if date}) > 1:
        raise InputError(f"{name}: has both calendar dates and day numbers")
    return [date for date in dates if date]


def _parse_column(texts: list[str], order: DateOrder | None, hint: str) -> tuple[list[Date | None], dict[int, str]]:
    """The dates in the `DateOrder` that parses the most `texts`, and the errors of non-empty texts, by index."""
    orders = [order] if order else DateOrder
    candidates = [[_parse_date(text, candidate, order is not None) for text in texts] for candidate in orders]
    min_failure_count = min(dates.count(None) for dates in candidates)
    dates, *alternatives = (dates for dates in candidates if dates.count(None) == min_failure_count)
    errors = {index: _explain_error(text, order, hint) for index, text in enumerate(texts) if text and not dates[index]}
    for alternative in alternatives:
        for index, (date, other) in enumerate(zip(dates, alternative, strict=True)):
            if date and other and date != other:
                errors[index] = f"could be {date} or {other}; {hint}"
                break
    if all(map(_MONTH_AND_YEAR.fullmatch, filter(None, texts))):
        cause = "could be a day number, or a month and year; write dates as 2021-03-25"
        errors |= {index: cause for index, text in enumerate(texts) if text}
    return dates, errors | find_ambiguous_numbers(texts)


def _find_swapped_dates(texts: list[str], dates: list[Date | None]) -> dict[int, str]:
    """A spreadsheet that expects the other order swaps day and month for days up to 12, and keeps the rest as text."""
    parsed = {i: datetime.fromisoformat(str(date)) for i, date in enumerate(dates) if date and date.is_calendar_date}
    converted = [index for index in parsed if _DATE_CELL.fullmatch(texts[index])]
    unconverted = [index for index in parsed if _YEAR_LAST.fullmatch(_normalize_separators(texts[index]))]
    if not unconverted or any(parsed[i].day <= 12 for i in unconverted) or any(parsed[i].day > 12 for i in converted):
        return {}
    cause = f"may have had its day and month swapped by the spreadsheet, which left {texts[unconverted[0]]!r} as text"
    return {index: f"{cause}; retype the column" for index in converted if parsed[index].day != parsed[index].month}


def _parse_date(text: str, order: DateOrder, allow_short_year: bool) -> Date | None:
    if _SIX_DIGIT_DATE.fullmatch(text):
        return None
    if _DAY_NUMBER.fullmatch(normalized := normalize_number(text)):
        number = round(float(normalized), 6)
        return Date(int(number) if number.is_integer() else number)
    # 20-01-15 may also start with its year, so it needs an explicit order.
    years = ("%Y", "%y") if allow_short_year else ("%Y",)
    for date_format in (*_UNAMBIGUOUS_FORMATS, *(f"{_ORDERED_FORMATS[order]} {year}" for year in years)):
        with suppress(ValueError):
            if (parsed := datetime.strptime(_normalize_separators(text), date_format)).year in _YEARS:
                return Date(parsed.toordinal(), is_calendar_date=True, seconds=_parse_seconds(text))
    return None


def _parse_seconds(text: str) -> float:
    """`Date.seconds` for a calendar date's `text`. Raises a ValueError for an invalid time."""
    if not (match := _TIME_OF_DAY.search(text)):
        return 0
    clock = match["digits"] or re.sub(r"^(?=\d:)", "0", match["clock"])
    parsed = time.fromisoformat(f"{clock}{match['fraction'] or ''}{match['offset'] or ''}")
    hour = parsed.hour % 12 + 12 * (match["half"].upper() == "P") if match["half"] else parsed.hour
    elapsed = timedelta(hours=hour, minutes=parsed.minute, seconds=parsed.second, microseconds=parsed.microsecond)
    return (elapsed - (parsed.utcoffset() or timedelta())).total_seconds() if elapsed else 0


def _normalize_separators(text: str) -> str:
    return re.sub(r"[-/.,\s]+", " ", _IGNORED_LETTERS.sub("", _TIME_OF_DAY.sub("", text))).strip()


def _explain_error(text: str, order: DateOrder | None, hint: str) -> str:
    if _SIX_DIGIT_DATE.fullmatch(text):
        return "could be a day number, or a date with a two-digit year; write dates as 2021-03-25"
    if not order and _SHORT_YEAR.fullmatch(_normalize_separators(text)):
        return f"has a two-digit year; {hint}"
    if any(_parse_date(text, other, allow_short_year=True) for other in DateOrder):
        return f"is not {order}" if order else "has its day and month in a different order than other rows"
    return "is neither a calendar date, such as 2021-03-25, nor a day number"
