import re

from hypothesis import given, settings
from hypothesis import strategies as st

from regpipe.data.identifiers import build_group_name, to_bids_label


@settings(max_examples=300)
@given(st.sets(st.text(min_size=1) | st.text("./-+ a_é$", min_size=1), min_size=2, max_size=8))
def test_labels_are_alphanumeric_and_differ_unless_only_separators_do(identifiers):
    labels = set(map(to_bids_label, identifiers))
    assert len(labels) >= len({re.sub(r"[_. -]", "", identifier) for identifier in identifiers})
    assert all(re.fullmatch(r"[A-Za-z0-9]{1,48}", label) for label in labels)


def test_labels_drop_separators_and_bids_prefixes():
    assert list(map(to_bids_label, ["007", "sub-01", "TCGA-02_1", "month 6"])) == ["007", "01", "TCGA021", "month6"]
    assert to_bids_label("-30") != to_bids_label("30")


def test_group_names_are_readable_and_of_bounded_length():
    assert build_group_name("007", ["pre", "m06"]) == "007+pre+m06"
    sessions = [f"session{number}" for number in range(100)]
    assert len(build_group_name("007", sessions)) < 100
    assert build_group_name("007", sessions) != build_group_name("007", sessions[:50] + sessions[51:])
