"""Removing absolute paths, which often contain a patient's name, from text that is published."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from regpipe.data.quality import QualityIssue

# Directory names may contain spaces. A slash within a word, a URL or a relative path starts no match.
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s'"`(\[=,])/[^\s/](?:[^\n:"]*/)?[^\s/:'"`,;)\]]*""")


def redact_paths(text: str, names: Mapping[str, str]) -> str:
    """Replace each path in `names` with its name, such as its samplesheet column, and any other with "<path>"."""
    for path in sorted(names, key=len, reverse=True):
        if "/" in path or "." in path:  # a directory that is named like a word or a number would match other text
            text = text.replace(path, names[path])
    return _ABSOLUTE_PATH.sub("<path>", text)


def redact_issues(issues: Iterable[QualityIssue], names: Mapping[str, str]) -> tuple[QualityIssue, ...]:
    return tuple(replace(issue, message=redact_paths(issue.message, names)) for issue in issues)
