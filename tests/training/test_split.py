from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from regpipe import InputError
from regpipe.data.options import TEST_FRACTION
from regpipe.training.split import split_subjects


def test_thesis_cohort_is_split_46_to_15():
    subjects = [f"{number:03}" for number in range(61)]
    splits = split_subjects(subjects, TEST_FRACTION, 0)
    assert Counter(splits.values()) == {"training": 39, "validation": 7, "test": 15}
    assert split_subjects(subjects, TEST_FRACTION, 1) != splits


@given(subjects=st.lists(st.text(min_size=1), min_size=3, unique=True), seed=st.integers(0, 99))
def test_every_subject_has_one_split_regardless_of_row_order(subjects, seed):
    splits = split_subjects(subjects, TEST_FRACTION, seed)
    assert splits.keys() == set(subjects)
    assert set(splits.values()) == {"training", "validation", "test"}
    assert split_subjects(subjects[::-1] * 2, TEST_FRACTION, seed) == splits


def test_too_few_subjects_are_rejected():
    with pytest.raises(InputError, match="more subjects with a group than 2"):
        split_subjects("ab", TEST_FRACTION, 0)
