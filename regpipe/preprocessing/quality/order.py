"""Whether the numbers or dates in a series' names agree with its order."""

import re
from collections.abc import Sequence
from itertools import pairwise

from regpipe.preprocessing.quality.series import CheckedSeries

# An ISO date, or a short number. Longer numbers may be identifiers, in no order.
_ORDINAL = re.compile(r"(?<!\d)(?:(?:19|20)\d\d[-_]?[01]\d[-_]?[0-3]\d|\d{1,3})(?!\d)")


def find_misordered_name(names: Sequence[str]) -> int | None:
    """The index of the first name whose number is below its predecessor's, if the names differ only in that number."""
    if len({_ORDINAL.sub("#", name) for name in names}) != 1:
        return None
    rows = ([int(re.sub(r"\D", "", text)) for text in _ORDINAL.findall(name)] for name in names)
    if len(varying := {column for column in zip(*rows, strict=True) if len(set(column)) > 1}) != 1:
        return None
    return next((index for index, (a, b) in enumerate(pairwise(varying.pop()), 1) if b < a), None)


def check_label_order(series: CheckedSeries) -> None:
    """A cohort's sessions are ordered by date, so labels that disagree point to a mistyped date."""
    if index := find_misordered_name(names := series.names):
        cause = f"its date is after that of {names[index - 1]}, which has a higher number; check both dates"
        series.add_issues("session_order", {index: cause}, "warning")
