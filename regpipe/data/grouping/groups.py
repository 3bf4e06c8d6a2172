"""Dividing a cohort's sessions into the groups that are registered together."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from regpipe.data.cohort import SessionRecord, Subject
from regpipe.data.grouping.across_surgery import Intervals, explain_unpaired, list_surgery_pairs
from regpipe.data.grouping.between_surgeries import count_groups, explain_ungrouped, list_groups
from regpipe.data.grouping.rules import MAX_SESSIONS, GroupingRules
from regpipe.data.identifiers import build_group_name
from regpipe.errors import InputError

MAX_GROUPS = 500_000


@dataclass(frozen=True)
class Group:
    """Sessions of one subject, in date order."""

    records: tuple[SessionRecord, ...]

    @property
    def subject(self) -> str:
        return self.records[0].subject

    @property
    def sessions(self) -> list[str]:
        return [record.session for record in self.records]

    @cached_property
    def name(self) -> str:
        return build_group_name(self.subject, self.sessions)


@dataclass(frozen=True)
class Grouping:
    """A cohort's groups, sorted by subject and date, and the reason for each session that is in no group.

    Each of the `intervals` is the union of the groups between the same two surgeries, or across the same surgery.
    """

    groups: list[Group]
    intervals: list[Group]
    excluded: dict[SessionRecord, str]

    @cached_property
    def records(self) -> list[SessionRecord]:
        """The sessions that are in at least one group."""
        return list(dict.fromkeys(record for interval in self.intervals for record in interval.records))

    def format_summary(self) -> str:
        subject_count = len({record.subject for record in self.records})
        return (
            f"Groups: {len(self.groups):,}, subjects: {subject_count:,}, sessions: {len(self.records):,}, "
            f"excluded sessions: {len(self.excluded):,}"
        )

    def format_exclusions(self) -> list[str]:
        return [f"Excluded {record.subject}, {record.session}: {reason}" for record, reason in self.excluded.items()]


def build_groups(subjects: Sequence[Subject], rules: GroupingRules) -> Grouping:
    """Sessions with a quality error are excluded before the others are grouped."""
    rejected = dict(item for subject in subjects for item in _find_rejected_sessions(subject))
    recovering = dict(item for subject in subjects for item in _find_recovery_sessions(subject, rules))
    unusable = recovering | rejected
    groups_by_interval: list[list[tuple[SessionRecord, ...]]] = []
    reasons: dict[SessionRecord, str] = {}
    if rules.across_surgery:
        for subject in subjects:
            intervals = _split_at_surgeries(subject, recovering)
            groups_by_interval += list_surgery_pairs(intervals, rules, rejected)
            reasons |= explain_unpaired(intervals, rules, rejected, has_surgery=bool(subject.surgery_dates))
    else:
        intervals = [interval for subject in subjects for interval in _split_at_surgeries(subject, unusable)]
        _check_group_count(intervals, rules)
        groups_by_interval = [list_groups(interval, rules) for interval in intervals]
        reasons = {record: explain_ungrouped(interval, rules) for interval in intervals for record in interval}

    unions = [Group(tuple(sorted(set().union(*groups)))) for groups in groups_by_interval if groups]
    grouped = {record for union in unions for record in union.records}
    excluded = {record: reason for record, reason in sorted((reasons | unusable).items()) if record not in grouped}
    return Grouping([Group(records) for groups in groups_by_interval for records in groups], unions, excluded)


def build_validated_groups(subjects: Sequence[Subject], rules: GroupingRules) -> Grouping:
    """Raise an InputError if there is no group, or an interval has more than `MAX_SESSIONS` sessions."""
    grouping = build_groups(subjects, rules)
    if not grouping.groups:
        raise InputError("\n".join(["The rules leave no group to register.", *grouping.format_exclusions()]))
    longest = max(grouping.intervals, key=lambda interval: len(interval.records))
    if len(longest.records) > MAX_SESSIONS:
        raise InputError(
            f"subject {longest.subject!r} has {len(longest.records)} sessions with no surgery between them, "
            f"which is over the limit of {MAX_SESSIONS}"
        )
    return grouping


def _find_rejected_sessions(subject: Subject) -> Iterator[tuple[SessionRecord, str]]:
    """Each session that has a quality error, with the message of its first."""
    messages = {issue.session: issue.message for issue in reversed(subject.issues) if issue.severity == "error"}
    return ((record, messages[record.session]) for record in subject.records if record.session in messages)


def _find_recovery_sessions(subject: Subject, rules: GroupingRules) -> Iterator[tuple[SessionRecord, str]]:
    """Each session within `recovery_days` after a surgery, with its exclusion reason."""
    for record in subject.records:
        if any(map(record.date.is_tied_with, subject.surgery_dates)):
            yield record, "it has the date of a surgery; to define their order, give both a time of day or a fraction"
        elif surgery_count := bisect_right(subject.surgery_dates, record.date):
            days = record.date - subject.surgery_dates[surgery_count - 1]
            if rules.recovery_days and days <= rules.recovery_days:
                yield record, f"{days} days after a surgery, within the {rules.recovery_days} days of recovery"


def _split_at_surgeries(subject: Subject, omitted: Container[SessionRecord]) -> list[list[SessionRecord]]:
    """The non-empty intervals of the sessions that are not `omitted`."""
    records = (record for record in subject.records if record not in omitted)
    intervals = groupby(records, lambda record: bisect_right(subject.surgery_dates, record.date))
    return [list(interval) for _, interval in intervals]


def _check_group_count(intervals: Intervals, rules: GroupingRules) -> None:
    counts: Counter[str] = Counter()
    for interval in intervals:
        counts[interval[0].subject] += count_groups(interval, rules)
    if counts.total() > MAX_GROUPS:
        raise InputError(
            f"--group_size: the cohort would have more groups than the limit of {MAX_GROUPS:,}, and subject "
            f"{counts.most_common(1)[0][0]!r} the most; use a smaller size or 'all', or a lower --max_span_days"
        )
