"""Labels that are valid in paths, shells and BIDS, and that do not depend on the rest of the cohort."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from hashlib import sha256

_SIMPLE_IDENTIFIER = re.compile(r"(?:sub-|ses-)?([A-Za-z0-9](?:[A-Za-z0-9_. -]{0,46}[A-Za-z0-9])?)")
_MAX_GROUP_NAME_LENGTH = 120


@cache
def to_bids_label(identifier: str) -> str:
    """The ASCII letters and digits of `identifier`. A hash is appended if more than separators were removed."""
    if match := _SIMPLE_IDENTIFIER.fullmatch(identifier):
        return _keep_alphanumerics(match[1])
    return f"{_keep_alphanumerics(unicodedata.normalize('NFKD', identifier))[:36]}x{_hash_text(identifier)}"


def build_group_name(subject: str, sessions: Sequence[str]) -> str:
    """The subject and its sessions, such as 007+pre+m06+m12. A hash replaces the middle of a long name."""
    parts = [to_bids_label(identifier) for identifier in (subject, *sessions)]
    name = "+".join(parts)
    return name if len(name) <= _MAX_GROUP_NAME_LENGTH else "+".join([*parts[:2], _hash_text(name), parts[-1]])


def _keep_alphanumerics(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "", text)


def _hash_text(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:10]
