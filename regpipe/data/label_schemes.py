"""Label schemes: which compartment each value of a tumor segmentation stands for."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from regpipe.errors import InputError

MAX_LABEL = 2**15 - 1
CAVITY, BACKGROUND = "cavity", "background"
TUMOR_COMPARTMENTS = ("enhancing", "nonenhancing", "necrosis", "edema", "tumor")
"""`tumor` is tumor of no particular kind."""
COMPARTMENTS = (*TUMOR_COMPARTMENTS, CAVITY, BACKGROUND)
WHOLE_TUMOR = "whole_tumor"
"""The union of the tumor compartments, with the holes that they enclose, and without cavities."""


@dataclass(frozen=True)
class LabelScheme:
    """`name` is what `parse_label_scheme` accepts. `compartments` are by label value."""

    name: str
    compartments: dict[int, str]

    def get_values(self, *compartments: str) -> list[int]:
        return [value for value, compartment in self.compartments.items() if compartment in compartments]


LABEL_SCHEMES = {
    scheme.name: scheme
    for scheme in (
        LabelScheme("brats2021", {1: "necrosis", 2: "edema", 4: "enhancing"}),
        LabelScheme("brats2023", {1: "necrosis", 2: "edema", 3: "enhancing"}),
        LabelScheme("brats2024", {1: "nonenhancing", 2: "edema", 3: "enhancing", 4: CAVITY}),
        LabelScheme("hd-glio", {1: "edema", 2: "enhancing"}),
        # Its label 2 covers necrosis and cavities alike, and a cavity must never count as tumor.
        LabelScheme("deepbratumia", {1: "enhancing", 2: CAVITY, 3: "edema"}),
    )
}


def parse_label_scheme(text: str) -> LabelScheme:
    """Parse a key of `LABEL_SCHEMES`, or a list such as "1=edema,2=enhancing". Case and hyphens are ignored."""
    if "=" not in text:
        for scheme in LABEL_SCHEMES.values():
            if _normalize_name(scheme.name) == _normalize_name(text):
                return scheme
        raise InputError(
            f"label scheme {text!r} is unknown: choose among {', '.join(LABEL_SCHEMES)}, "
            "or give a list such as 1=edema,2=enhancing"
        )
    compartments: dict[int, str] = {}
    for item in filter(None, map(str.strip, re.split("[,;]", text))):
        value, _, name = map(str.strip, item.partition("="))
        if (compartment := _normalize_name(name)) not in COMPARTMENTS:
            raise InputError(f"label scheme {text!r}: {item!r} names none of {', '.join(COMPARTMENTS)}")
        if (value, compartment) == ("0", BACKGROUND):
            continue
        if not re.fullmatch("[0-9]{1,5}", value) or not 1 <= int(value) <= MAX_LABEL:
            raise InputError(f"label scheme {text!r}: the label in {item!r} must be an integer from 1 to {MAX_LABEL}")
        if compartments.setdefault(int(value), compartment) != compartment:
            raise InputError(f"label scheme {text!r}: label {value} has two compartments")
    if set(compartments.values()) <= {BACKGROUND}:
        raise InputError(f"label scheme {text!r}: every label is background")
    return build_label_scheme(compartments)


def build_label_scheme(compartments: dict[int, str]) -> LabelScheme:
    """A scheme that is named by its list."""
    compartments = dict(sorted(compartments.items()))
    return LabelScheme(",".join(f"{value}={name}" for value, name in compartments.items()), compartments)


def find_fitting_schemes(values: Collection[int]) -> list[LabelScheme]:
    """The named schemes that define all of the non-zero label `values`."""
    return [scheme for scheme in LABEL_SCHEMES.values() if scheme.compartments.keys() >= set(values)]


def is_cavity_ambiguous(values: Collection[int]) -> bool:
    """Whether the schemes that fit `values` disagree on which of them is a cavity, and so on the whole tumor.

    A glioma's segmentation nearly always has edema, so schemes under which it would have none are considered last.
    """
    schemes = find_fitting_schemes(values)
    schemes = [scheme for scheme in schemes if set(scheme.get_values("edema")) & set(values)] or schemes
    return len({frozenset(scheme.get_values(CAVITY)) & set(values) for scheme in schemes}) > 1


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()
