"""Pairs that span a surgery: the last session before it, with each session after it up to the next surgery.

An interval is a subject's sessions between two surgeries, in date order. It includes the `rejected` sessions, so that
an older session never silently replaces the last one before a surgery.
"""

from collections.abc import Container, Sequence
from itertools import pairwise

from regpipe.data.cohort import SessionRecord
from regpipe.data.grouping.rules import GroupingRules

type Intervals = Sequence[Sequence[SessionRecord]]


def list_surgery_pairs(
    intervals: Intervals, rules: GroupingRules, rejected: Container[SessionRecord]
) -> list[list[tuple[SessionRecord, ...]]]:
    """One subject's pairs, by surgery."""
    return [
        [(last, later) for later in after if later not in rejected and not _check_pair(last, later, rules, rejected)]
        for (*_, last), after in pairwise(intervals)
    ]


def explain_unpaired(
    intervals: Intervals, rules: GroupingRules, rejected: Container[SessionRecord], has_surgery: bool
) -> dict[SessionRecord, str]:
    """For each of a subject's sessions, the exclusion reason that applies if it is in no pair."""
    if len(intervals) < 2:
        reason = "no usable session is on the other side of a surgery" if has_surgery else "the subject has no surgery"
        return {record: reason for interval in intervals for record in interval}
    *earlier, last = intervals[0]
    reasons = dict.fromkeys(earlier, f"only the last session before a surgery is paired, which is {last.session}")
    reasons[last] = "no session after the surgery could be paired with it"
    for before, after in pairwise(intervals):
        reasons |= {record: _check_pair(before[-1], record, rules, rejected) for record in after}
    return reasons


def _check_pair(
    before: SessionRecord, after: SessionRecord, rules: GroupingRules, rejected: Container[SessionRecord]
) -> str:
    """The reason why `after` cannot be paired with `before`, or "" if it can."""
    prefix, days = f"the last session before the surgery, {before.session}", after.date - before.date
    if before in rejected:
        return f"{prefix}, is excluded"
    if not rules.min_span_days <= days <= rules.max_span_days:
        return f"{prefix}, is {days} days earlier, not {rules.min_span_days} to {rules.max_span_days}"
    return ""
