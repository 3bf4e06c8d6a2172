"""Numbers as spreadsheets write them, in any locale."""

import math
import re
import unicodedata
from collections.abc import Sequence

_DECIMAL = re.compile(r"[+-]?\d+([.,])\d+")
_DECIMAL_OR_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
# Thousands that a space, or a different decimal separator after them, makes unambiguous.
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?P<separator>[ '.,])\d{3}((?!(?P=separator))[.,]\d+|(?<=[ ']\d{3}))")


def normalize_number(text: str) -> str:
    """`text` in ASCII, with a decimal point and no thousands separator, if it is a number."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if match := _THOUSANDS.fullmatch(text):
        text = text.replace(match["separator"], "")
    return text.replace(",", ".")


def parse_number(text: str) -> float:
    """NaN if `text` is not a number."""
    try:
        return float(normalize_number(text))
    except ValueError:
        return math.nan


def find_ambiguous_numbers(texts: Sequence[str]) -> dict[int, str]:
    """Errors by index: 1.400 may mean 1400, unless another of `texts` shows that its separator is the decimal one."""
    matches = {index: match for index, text in enumerate(texts) if (match := _DECIMAL_OR_THOUSANDS.fullmatch(text))}
    decimal_separators = {m[1] for i, text in enumerate(texts) if i not in matches and (m := _DECIMAL.fullmatch(text))}
    return {
        index: f"could be a fraction or thousands; write {match[0]}0 or {match[0].replace(match[1], '')}"
        for index, match in matches.items()
        if match[1] not in decimal_separators
    }
