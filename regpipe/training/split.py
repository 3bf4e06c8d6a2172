"""Assigning a cohort's subjects to the training, validation and test splits."""

from collections.abc import Iterable
from hashlib import sha256

from regpipe.errors import InputError

VALIDATION_FRACTION = 0.15  # of the subjects that are not in the test split


def split_subjects(subjects: Iterable[str], test_fraction: float, seed: int) -> dict[str, str]:
    """Each subject's split. Subjects are ranked by a hash of `seed` and their name, so their order has no effect."""
    ranked = sorted(set(subjects), key=lambda subject: sha256(f"{seed} {subject}".encode()).digest())
    test_count = max(round(test_fraction * len(ranked)), int(test_fraction > 0))
    validation_count = max(round(VALIDATION_FRACTION * (len(ranked) - test_count)), 1)
    if (training_count := len(ranked) - test_count - validation_count) < 1:
        raise InputError(
            f"training needs more subjects with a group than {len(ranked)}: "
            f"the test split takes {test_count} and the validation split {validation_count}"
        )
    splits = ["test"] * test_count + ["validation"] * validation_count + ["training"] * training_count
    return dict(sorted(zip(ranked, splits, strict=True)))
