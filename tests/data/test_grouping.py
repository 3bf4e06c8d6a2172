import cProfile
from dataclasses import replace
from itertools import combinations
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from regpipe.data.cohort import Date, SessionRecord, Subject
from regpipe.data.grouping.groups import build_groups, build_validated_groups
from regpipe.data.grouping.rules import GroupingRules
from regpipe.data.quality import QualityIssue
from regpipe.errors import InputError


def build_subject(days, surgeries=(), rejected_indices=(), name="p"):
    records = [SessionRecord(name, Date(day), f"{number:04}") for number, day in enumerate(sorted(days))]
    issues = [QualityIssue("noise", "noisy", "error", f"{index:04}") for index in rejected_indices]
    return Subject(name, records, [Date(day) for day in sorted(surgeries)], issues)


def list_group_days(days, surgeries=(), **rules):
    groups = build_groups([build_subject(days, surgeries)], GroupingRules(**rules)).groups
    return [[record.date.number for record in group.records] for group in groups]


def list_groups_by_brute_force(records, surgeries, rules):
    def is_within_interval(members):
        return not any(members[0].date.number < surgery < members[-1].date.number for surgery in surgeries)

    usable = [
        s for s in records if not any(0 <= s.date.number - surgery <= rules.recovery_days for surgery in surgeries)
    ]
    candidates = [
        members
        for size in range(2, len(usable) + 1)
        for members in combinations(usable, size)
        if is_within_interval(members)
    ]
    if rules.group_size == "all":
        candidates = [members for members in candidates if not any(set(members) < set(other) for other in candidates)]
    else:
        candidates = [members for members in candidates if len(members) == rules.group_size]
    return sorted(
        s for s in candidates if rules.min_span_days <= s[-1].date.number - s[0].date.number <= rules.max_span_days
    )


# Few distinct days, so that ties and the bounds of ranges occur often.
DAYS = st.integers(-3, 20)
RULES = st.builds(
    lambda size, recovery, min_span, span_range: GroupingRules(size, recovery, min_span, min_span + span_range),
    st.sampled_from([2, 3, 4, "all"]),
    st.integers(0, 3),
    st.integers(0, 6),
    st.integers(0, 20),
)


@settings(max_examples=500)
@given(st.lists(DAYS, min_size=3, max_size=8), st.sets(DAYS, max_size=2), RULES)
def test_groups_and_their_count_match_brute_force(days, surgeries, rules):
    subject = build_subject(days, surgeries)
    expected = list_groups_by_brute_force(subject.records, surgeries, rules)
    with patch("regpipe.data.grouping.groups.MAX_GROUPS", len(expected)):
        grouping = build_groups([subject], rules)
    assert [group.records for group in grouping.groups] == expected
    assert set(grouping.excluded) == set(subject.records).difference(*expected)
    if expected:
        with patch("regpipe.data.grouping.groups.MAX_GROUPS", len(expected) - 1), pytest.raises(InputError):
            build_groups([subject], rules)


@settings(max_examples=500)
@given(
    st.lists(DAYS, min_size=2, max_size=8),
    st.sets(DAYS, max_size=3),
    RULES,
    st.sets(st.integers(0, 7), max_size=2),
)
def test_pairs_across_surgeries_match_brute_force(days, surgeries, rules, rejected_indices):
    subject, rules = build_subject(days, surgeries, rejected_indices), replace(rules, group_size=2, across_surgery=True)
    rejected = {record for index, record in enumerate(subject.records) if index in rejected_indices}
    usable = [
        s for s in subject.records if not any(0 <= s.date.number - day <= rules.recovery_days for day in surgeries)
    ]

    def is_across_surgery(a, b):
        return any(a.date.number < day < b.date.number for day in surgeries)

    expected = [
        (a, b)
        for a, b in combinations(usable, 2)
        if is_across_surgery(a, b)
        and not any(a < other and is_across_surgery(other, b) for other in usable)
        and rules.min_span_days <= b.date.number - a.date.number <= rules.max_span_days
        and not {a, b} & rejected
    ]
    grouping = build_groups([subject], rules)
    assert [group.records for group in grouping.groups] == expected
    assert grouping.records == sorted(set().union(*expected))
    assert set(grouping.excluded) == set(subject.records).difference(*expected)
    assert all(grouping.excluded.values())


def test_each_unpaired_session_has_a_specific_reason():
    def get_reasons(days, surgeries, rejected=()):
        grouping = build_groups([build_subject(days, surgeries, rejected)], GroupingRules.for_surgery_pairs())
        return {record.date.number: reason for record, reason in grouping.excluded.items()}

    assert get_reasons([0, 50, 60, 61, 4000], [60]) == {
        0: "only the last session before a surgery is paired, which is 0001",
        60: "it has the date of a surgery; to define their order, give both a time of day or a fraction",
        4000: "the last session before the surgery, 0001, is 3950 days earlier, not 0 to 3287",
    }
    assert get_reasons([0, 50, 70], [60], rejected=[1])[70] == "the last session before the surgery, 0001, is excluded"
    assert get_reasons([50, 70], [60], rejected=[1]) == {
        50: "no session after the surgery could be paired with it",
        70: "noisy",
    }
    assert set(get_reasons([0, 100], []).values()) == {"the subject has no surgery"}
    assert set(get_reasons([0, 100], [-5]).values()) == {"no usable session is on the other side of a surgery"}


@pytest.mark.parametrize(("surgery_seconds", "expected"), [(200, [["b", "a"]]), (0, [])])
def test_times_of_day_order_sessions_around_a_surgery(surgery_seconds, expected):
    records = [SessionRecord("p", Date(700_000, True, seconds), name) for name, seconds in (("b", 100), ("a", 300))]
    subject = Subject("p", records, [Date(700_000, True, surgery_seconds)])
    assert [group.sessions for group in build_groups([subject], GroupingRules.for_surgery_pairs()).groups] == expected


def test_default_ranges_are_inclusive():
    assert all(list_group_days([day / 100, 30, round(day / 100 + 60, 2)]) for day in range(500))
    assert list_group_days([0, 30, 60]) == [[0, 30, 60]]
    assert list_group_days([0, 30, 3287]) == [[0, 30, 3287]]
    assert list_group_days([0, 30, 59]) == list_group_days([0, 30, 3288]) == []
    assert list_group_days([-100, -1, 0, 90, 91, 200], [0], group_size=2) == [[-100, -1], [91, 200]]


def test_too_many_groups_are_rejected_without_listing_them():
    with pytest.raises(InputError, match="limit of 500,000, and subject 'p' the most"):
        build_groups([build_subject(range(2000))], GroupingRules(group_size=40))


@pytest.mark.parametrize(
    "rule",
    [
        {"group_size": 1},
        {"group_size": "any"},
        {"recovery_days": -1},
        {"max_span_days": 59},
        {"group_size": 3, "across_surgery": True},
    ],
)
def test_invalid_rule_is_rejected_with_its_option_name(rule):
    with pytest.raises(InputError, match=f"^--{next(iter(rule))}:"):
        GroupingRules(**rule)


def test_rejected_session_is_excluded_before_grouping():
    records = [SessionRecord("p", Date(100 * number), f"v{number}") for number in range(4)]
    issues = [
        QualityIssue("coverage", "only a warning", "warning", "v0"),
        QualityIssue("noise", "too noisy", "error", "v1"),
        QualityIssue("consistency", "a later error", "error", "v1"),
    ]
    for size in (3, "all"):
        grouping = build_groups([Subject("p", records, issues=issues)], GroupingRules(size))
        assert [group.name for group in (*grouping.groups, *grouping.intervals)] == ["p+v0+v2+v3"] * 2
        assert grouping.excluded == {records[1]: "too noisy"}


@pytest.mark.parametrize("rules", [GroupingRules(), GroupingRules.for_surgery_pairs()], ids=["between", "across"])
def test_call_count_is_linear_in_the_subject_count(rules):
    def count_calls(subject_count):
        subjects = [build_subject(range(0, 900, 100), [450], [1], f"{index:04}") for index in range(subject_count)]
        with cProfile.Profile() as profile:
            grouping = build_validated_groups(subjects, rules)
        assert len({group.subject for group in grouping.groups}) == subject_count
        return sum(entry.callcount for entry in profile.getstats())

    assert count_calls(200) < 4.2 * count_calls(50)


def test_validation_rejects_no_groups_and_too_long_intervals():
    with pytest.raises(InputError, match=r"no group to register.\nExcluded p, 0000: a group needs 3 sessions"):
        build_validated_groups([build_subject([0, 100])], GroupingRules())
    assert build_validated_groups([build_subject(range(100))], GroupingRules("all")).groups
    with pytest.raises(InputError, match=r"subject 'p' has 101 sessions .* limit of 100"):
        build_validated_groups([build_subject(range(101))], GroupingRules("all"))
