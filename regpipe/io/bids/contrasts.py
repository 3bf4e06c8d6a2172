"""Which contrast a BIDS image shows, from its name and its sidecar."""

import re
import unicodedata

from regpipe.io.bids.files import BidsName, read_sidecar
from regpipe.io.validation import ValidationErrors

_CONTRASTS = {"flair": "flair", "t1w": "t1", "t2w": "t2", "t1ce": "t1ce", "t1gd": "t1ce", "t1c": "t1ce"}
_AGENT_FIELDS = ("ContrastBolusIngredient", "ContrastBolusAgent")

# These patterns apply to lowercase words, so that sagDark does not contain gd, nor SPACE ce.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|\+")
_AGENT = re.compile(
    r"\b(gd|gad)|(gd|gad|gado|gadolinium|contrast)\b|\b(ce|km|enhanced)\b|(\+|\bt 1) c\b|\bt 1 ce"
    r"|post ?(gd|gad|con|ce?\b)|post\b(?! (op|surg|rt|treat|fossa|proc))"
)
_NO_AGENT = re.compile(
    r"(no|non|pre|wo|w o|without) ?(gd|gad|contrast)|(\b(n|no|non|not|un|wo|w o|without)|pre) ?(ce?|con|km|enhanced)\b"
    r"|pre\b(?! (op|surg|rt|treat|proc|scan))|\b(native?|plain)\b"
)
_NEGATIVE_VALUE = re.compile(r"no?|non|none|n ?a|false|off|wo|without|no agent|0*")


def identify_contrast(image: BidsName, errors: ValidationErrors) -> str | None:
    """The image's samplesheet column, or None if it is not a magnitude image of a known contrast."""
    if image.entities.get("part", "mag") != "mag" or image.entities.keys() & {"label", "lesion"}:
        return None
    contrast = _CONTRASTS.get(image.suffix.lower())
    return "t1ce" if contrast == "t1" and _is_enhanced(image, errors) else contrast


def _is_enhanced(image: BidsName, errors: ValidationErrors) -> bool:
    """The name overrides the sidecar, because scanners often record the agent in every series of an examination."""
    if "ce" in image.entities:
        return _names_agent(image.entities["ce"])
    if (is_enhanced := _parse_description(image.entities.get("acq", ""))) is not None:
        return is_enhanced
    sidecar = read_sidecar(image, errors)
    if (is_enhanced := _parse_description(str(sidecar.get("SeriesDescription") or ""))) is not None:
        return is_enhanced
    return any(_names_agent(str(sidecar.get(field) or "")) for field in _AGENT_FIELDS)


def _names_agent(value: str) -> bool:
    """For a field that holds the agent's name, any value does, unless it is a negation."""
    words = _split_words(value)
    return not (_NEGATIVE_VALUE.fullmatch(words) or _NO_AGENT.search(words))


def _parse_description(text: str) -> bool | None:
    """Whether free text says that an agent was given. None if it does not say."""
    words = _split_words(text)
    return False if _NO_AGENT.search(words) else True if _AGENT.search(words) else None


def _split_words(text: str) -> str:
    return " ".join(_WORD.findall(unicodedata.normalize("NFKC", text))).lower()
