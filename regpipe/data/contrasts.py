"""The MRI contrasts of a session."""

from collections import Counter
from collections.abc import Container, Iterable

from regpipe.errors import InputError

CONTRAST_NAMES = {"flair": "FLAIR", "t1": "T1", "t1ce": "contrast-enhanced T1", "t2": "T2"}
CONTRASTS = tuple(CONTRAST_NAMES)

PRIMARY_CONTRAST, SECONDARY_CONTRASTS = CONTRASTS[0], CONTRASTS[1:]
"""The defaults. Every session has its cohort's primary contrast, and its other contrasts are coregistered to that."""


def select_primary_contrast(sessions: Iterable[Container[str]]) -> str:
    """From each session's contrasts: FLAIR if any session has it, and otherwise the first of the most common."""
    counts = Counter(name for session in sessions for name in CONTRASTS if name in session)
    return PRIMARY_CONTRAST if counts[PRIMARY_CONTRAST] else max(CONTRASTS, key=counts.__getitem__)


def parse_contrasts(names: Iterable[str]) -> tuple[str, ...]:
    """Validate names in any letter case, and return them in the order of `CONTRASTS`."""
    requested = {name.strip().lower() for name in names}
    if unknown := sorted(requested.difference(CONTRASTS)):
        raise InputError(f"contrast {unknown[0]!r} is unknown: choose among {', '.join(CONTRASTS)}")
    return tuple(name for name in CONTRASTS if name in requested)
