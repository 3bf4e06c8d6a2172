"""The lists of `regpipe.register` and `regpipe measure`, which have one item per scan."""

import datetime
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any

from regpipe.data.cohort import MAP_COLUMNS, Date
from regpipe.errors import InputError
from regpipe.io.dates import parse_dates
from regpipe.io.images.reader import ImageSource, get_source_path
from regpipe.preprocessing.quality.order import find_misordered_name

type ImageList = Sequence[ImageSource | None] | None
type DateList = Sequence[datetime.date | float | str | None] | None


def split_by_scan(scan_count: int, **lists: Any) -> list[dict[str, Any]]:
    """Each scan's items that are not None, from `lists` by samplesheet column. A "date" is parsed.

    A single map belongs to the first scan.
    """
    columns = {column: convert_to_list(items) for column, items in lists.items() if items is not None}
    for column, items in columns.items():
        if column in MAP_COLUMNS and len(items) == 1:
            items += [None] * (scan_count - 1)
        if len(items) != scan_count:
            noun = "dates" if column == "date" else f"{column.replace('_', ' ').removesuffix('s')} files"
            raise InputError(
                f"{scan_count} scans need {scan_count} {noun}, one each, not {len(items)}; "
                "write - (None in Python) for a session that has none"
            )
    if "date" in columns:
        dates = parse_ordered_dates(columns["date"])
        columns["date"] = list(map(dates.get, range(scan_count)))
    return [
        {column: items[index] for column, items in columns.items() if items[index] is not None}
        for index in range(scan_count)
    ]


def convert_to_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]


def parse_ordered_dates(values: Sequence[object]) -> dict[int, Date]:
    """The dates that are not None, by the scan's index."""
    known = {index: value for index, value in enumerate(values) if value is not None}
    dates = parse_dates(list(known.values()))
    if any(later < earlier and not later.is_tied_with(earlier) for earlier, later in combinations(dates, 2)):
        raise InputError(f"--dates: {', '.join(map(str, dates))} are not in order; give the scans from first to last")
    return dict(zip(known, dates, strict=True))


def check_name_order(scans: Sequence[ImageSource]) -> None:
    """Reject paths that differ only in a number or date and are out of its order, as a glob's t1 t10 t2 are.

    Descending numbers are a deliberate reversal, unless they are also in a glob's order, as t10 t2 are.
    """
    names = [str(get_source_path(scan) or "") for scan in scans]
    if (index := find_misordered_name(names)) and (find_misordered_name(names[::-1]) or names == sorted(names)):
        raise InputError(
            f"{names[index]}: is listed after {names[index - 1]}, which has a higher number; list the scans in date "
            "order, or give --dates to confirm this order"
        )
