"""Interpreting the values of a tumor segmentation."""

from collections.abc import Iterable

import numpy as np

from regpipe.core.resampling import resample_volume
from regpipe.core.volume import Volume
from regpipe.data.label_schemes import CAVITY, MAX_LABEL, LabelScheme, find_fitting_schemes, is_cavity_ambiguous
from regpipe.data.session import Session
from regpipe.errors import InputError

_MAX_LISTED_VALUES = 8


def add_tumor_labels(session: Session, segmentation: Volume, scheme: LabelScheme | None, name: str) -> Session:
    """Divide a session's tumor mask into the compartments of `segmentation`, the file `name` that it was read from.

    Without a `scheme`, the only named one that fits the values and has a cavity among them is used, with a quality
    issue. Schemes that disagree on the cavity give an issue that withholds the tumor's figures.
    A binary mask or a probability map then leaves the session unchanged.
    """
    values = _list_values(segmentation)
    if scheme and (unknown := [value for value in values if value not in scheme.compartments]):
        raise InputError(
            f"{name}: has the values {_format_values(unknown)}, which label scheme {scheme.name} does not define; "
            f"its labels are {_format_values(scheme.compartments)}"
        )
    if not scheme:
        schemes = find_fitting_schemes(values)
        is_binary = values in ([], [1]) or (len(values) == 1 and not schemes)
        if is_binary or not all(value == int(value) and 0 < value <= MAX_LABEL for value in values):
            return session
        if len(schemes) == 1 and set(schemes[0].get_values(CAVITY)) & set(values):
            scheme = schemes[0]
            session = session.add_issue(
                "label_scheme",
                f"the tumor labels {_format_values(values)} fit only label scheme {scheme.name}, so label "
                f"{scheme.get_values(CAVITY)[0]} is read as a cavity; give --label-scheme to confirm or change that",
            )
        elif is_cavity_ambiguous(values):
            session = session.add_issue(
                "ambiguous_labels",
                f"the tumor labels {_format_values(values)} fit the schemes {', '.join(s.name for s in schemes)}, "
                "which disagree on whether one is a resection cavity, so the tumor is not measured; give "
                "--label-scheme, which `regpipe measure` also takes",
            )
    labels, grid = segmentation.data.astype(np.int16), session.image.grid
    if not segmentation.grid.matches(grid):
        labels = resample_volume(segmentation.with_data(labels), grid).data
    return session.with_tumor_labels(Volume(labels, grid), scheme)


def _list_values(volume: Volume) -> list[int]:
    """The distinct non-zero values, which are fractional in a probability map."""
    return np.unique(volume.data[volume.data != 0]).tolist()


def _format_values(values: Iterable[float]) -> str:
    texts = [f"{value:g}" for value in values]
    return ", ".join(texts[:_MAX_LISTED_VALUES]) + (", ..." if len(texts) > _MAX_LISTED_VALUES else "")
