"""Groups within one interval, which is the usable sessions between two surgeries, in date order."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import combinations
from math import comb

from regpipe.data.cohort import SessionRecord
from regpipe.data.grouping.rules import GroupingRules

_ROUNDING_DAYS = 1e-7  # keeps the bounds inclusive for fractional day numbers


def list_groups(interval: Sequence[SessionRecord], rules: GroupingRules) -> list[tuple[SessionRecord, ...]]:
    index_tuples = (
        (first, *middle, last)
        for first, last_indices in _iterate_endpoints(interval, rules)
        for last in last_indices
        for middle in combinations(range(first + 1, last), _get_group_size(interval, rules) - 2)
    )
    return [tuple(interval[index] for index in indices) for indices in sorted(index_tuples)]


def count_groups(interval: Sequence[SessionRecord], rules: GroupingRules) -> int:
    """In closed form: the combinations within `max_span_days`, minus those below `min_span_days`."""
    later_count = _get_group_size(interval, rules) - 1
    return sum(
        comb(last_indices.stop - first - 1, later_count) - comb(last_indices.start - first - 1, later_count)
        for first, last_indices in _iterate_endpoints(interval, rules)
    )


def explain_ungrouped(interval: Sequence[SessionRecord], rules: GroupingRules) -> str:
    if len(interval) < (size := _get_group_size(interval, rules)):
        return f"a group needs {size} sessions with no surgery between them, but its interval has {len(interval)}"
    return f"no group of {size} that includes it spans {rules.min_span_days} to {rules.max_span_days} days"


def _get_group_size(interval: Sequence[SessionRecord], rules: GroupingRules) -> int:
    return max(len(interval), 2) if rules.group_size == "all" else rules.group_size


def _iterate_endpoints(interval: Sequence[SessionRecord], rules: GroupingRules) -> Iterator[tuple[int, range]]:
    """Each index at which a group can start, with the indices at which that group can end."""
    days, group_size = [record.date.number for record in interval], _get_group_size(interval, rules)
    for first, day in enumerate(days):
        start = max(bisect_left(days, day + rules.min_span_days - _ROUNDING_DAYS), first + group_size - 1)
        if last_indices := range(start, bisect_right(days, day + rules.max_span_days + _ROUNDING_DAYS)):
            yield first, last_indices
