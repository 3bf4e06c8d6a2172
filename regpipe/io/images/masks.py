"""Reading a mask or a label map that belongs to a scan."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from regpipe.core.grid import Grid
from regpipe.core.labels import is_label_map
from regpipe.core.volume import Volume
from regpipe.errors import InputError
from regpipe.io.images.interpolated_labels import INTEGER_TOLERANCE, find_single_label, has_rounding_halo
from regpipe.io.images.nibabel_formats import read_coded_grids
from regpipe.io.images.reader import (
    ImageSource,
    get_source_path,
    get_source_selection,
    is_dicom_path,
    prefix_errors,
    read_content,
)
from regpipe.io.images.structures import Structures
from regpipe.io.selection import SEPARATOR

type MaskKind = Literal["brain", "tumor", "labels", "target"]

_MAX_LABELS = 32
_MAX_PROBABILITY = 1.5  # spline interpolation overshoots 1
_DEFAULT_NAME = re.compile(r"((segment|label)[\s_-]*)?[\d_]*", re.IGNORECASE)
_TUMOR_NAME = re.compile(
    r"tumou?r|neoplas|glio|lesion|edema|enhanc|necro|hyperintens|infiltrat"
    r"|(?<![a-z])(core|mass|gtv|et|tc|wt|ed|ncr|netc?|snfh)(?![a-z])",
    re.IGNORECASE,
)
_NON_TUMOR_NAME = re.compile(
    r"cavity|resect|[cp]tv|margin|\+\s*\d|healthy|contralateral|ventricle|white.matter|brain(?!.?tumo)"
    r"|(?<![a-z])(normal|bed|wm|not?|non.?tumou?r|without)(?![a-z])",
    re.IGNORECASE,
)
_INTERPOLATION_ADVICE = "resample label maps with nearest-neighbor interpolation"


@dataclass(frozen=True)
class ScanReference:
    """The scan that a mask belongs to, and the grid on which it was read."""

    source: ImageSource
    grid: Grid


@dataclass(frozen=True)
class LabelMap:
    """Non-negative integer or boolean `labels` on their own grid, 0 outside the mask.

    `implies_scheme` unless they merely enumerate a file's segments or channels, or the user has selected among them.
    """

    labels: Volume
    implies_scheme: bool

    @property
    def mask(self) -> Volume:
        return self.labels.with_data(self.labels.data.astype(bool, copy=False))


def read_label_map(
    source: ImageSource, name: str, kind: MaskKind, scan: ScanReference, on_warning: Callable[[str], None]
) -> LabelMap:
    """Read labels, probabilities, channels or structures. Errors start with `name`."""
    selection = get_source_selection(source)
    with prefix_errors(name):
        content = read_content(source, on_warning, scan.grid)
        if isinstance(content, Structures):
            check_frame_of_reference(source, scan.source)
            labels = content.build_label_map(content.find_numbers(selection) or _select_by_default(content, kind))
        else:
            labels = _select_values(_convert_to_labels(content, kind, on_warning), selection)
        grid = _match_scan_header(source, labels.grid, scan)
    return LabelMap(Volume(labels.data, grid), isinstance(content, Volume) and not selection)


def _select_by_default(structures: Structures, kind: MaskKind) -> list[int]:
    """All structures, if their union is certain to be the mask."""
    names = structures.names.values()
    has_other_tissue = kind == "tumor" and any(map(_NON_TUMOR_NAME.search, names))
    are_compartments = structures.are_compartments and all(
        _DEFAULT_NAME.fullmatch(name) or (kind == "tumor" and _TUMOR_NAME.search(name)) for name in names
    )
    if not has_other_tissue and (kind == "labels" or len(names) < 2 or are_compartments):
        return list(structures.names)
    raise InputError(
        f"has the structures {structures.format_names()}. Select those of the {kind} mask by "
        f"appending names or numbers to the path, as in FILE{SEPARATOR}NAME or FILE{SEPARATOR}1{SEPARATOR}2"
    )


def _convert_to_labels(volume: Volume, kind: MaskKind, on_warning: Callable[[str], None]) -> Volume:
    data, maximum = volume.data, volume.data.max()
    if maximum < 0.5 and data.any():
        raise InputError("no value reaches 0.5, so the mask would be empty")
    if maximum < _MAX_PROBABILITY:
        return volume.with_data(data >= 0.5 if data.dtype.kind == "f" else data > 0)
    labels = np.rint(data).clip(0, 2**24) if data.dtype.kind == "f" else data.clip(0)
    is_integer = data.dtype.kind != "f" or abs(data.clip(0) - labels).max() <= INTEGER_TOLERANCE
    if kind == "labels":
        if not is_label_map(labels):
            raise InputError("is not a label map: it has many values, and they form no regions")
        if not is_integer:
            raise InputError(f"has non-integer values; {_INTERPOLATION_ADVICE}")
        return volume.with_data(labels.astype(np.int32))
    is_continuous = not is_integer or (maximum > _MAX_LABELS and len(np.unique(labels)) > _MAX_LABELS)
    has_halo = not is_continuous and kind == "tumor" and has_rounding_halo(labels)
    if (is_continuous or (has_halo and maximum > 2)) and (label := find_single_label(data)):
        on_warning(f"label {label} was interpolated, so the mask is the voxels of at least {label / 2:g}")
        return volume.with_data(np.int32(label) * (data >= label / 2))
    if is_continuous and kind == "tumor":  # a skull-stripped scan or a parcellation is a valid brain mask
        raise InputError(
            f"has a range of values up to {maximum:g}; a tumor mask needs integer labels, or values of 0 to 1. "
            f"Is it a scan, or were several labels interpolated? Then {_INTERPOLATION_ADVICE}"
        )
    if has_halo:
        on_warning(
            "label 1 forms a thin, partial halo, as when labels are interpolated and then rounded, which dilates the "
            f"mask; {_INTERPOLATION_ADVICE}"
        )
    return volume.with_data(labels.astype(np.int32))


def _select_values(labels: Volume, selection: Sequence[str]) -> Volume:
    """A selected value need not occur, since a compartment may be absent from a session."""
    if not selection:
        return labels
    if names := [text for text in selection if not text.isdecimal()]:
        raise InputError(f"has no named structures, so {names[0]!r} cannot be selected; give label values")
    return labels.with_data(labels.data * np.isin(labels.data, list(map(int, selection))))


def check_frame_of_reference(source: ImageSource, scan_source: ImageSource) -> None:
    mask_path, scan_path = get_source_path(source), get_source_path(scan_source)
    if mask_path and scan_path and is_dicom_path(mask_path) and is_dicom_path(scan_path):
        from regpipe.io.images.dicom.reader import read_frames_of_reference

        mask_frames, scan_frames = read_frames_of_reference(mask_path, True), read_frames_of_reference(scan_path, False)
        if mask_frames and scan_frames and mask_frames.isdisjoint(scan_frames):
            raise InputError(
                "has another DICOM frame of reference than its scan, as when it was drawn on a planning CT or on "
                "another session; export it on this scan"
            )


def _match_scan_header(source: ImageSource, grid: Grid, scan: ScanReference) -> Grid:
    """Correct a mask's `grid` if its writer took the other of a NIfTI scan's qform and sform than regpipe does."""
    if grid.matches(scan.grid):
        return grid
    scan_grids = read_coded_grids(get_source_path(scan.source) or scan.source)
    mask_grids = read_coded_grids(get_source_path(source) or source)
    if "sform" in scan_grids and "sform" in mask_grids and mask_grids["sform"].matches(scan_grids["sform"]):
        return scan.grid
    for unused in (candidate for candidate in scan_grids.values() if not candidate.matches(scan.grid)):
        # If the forms differ by whole voxels, a cropped mask fits both. nibabel reads the sform, and writes only that.
        is_from_nibabel = list(mask_grids) == ["sform"] and unused is scan_grids.get("sform")
        has_same_voxels = grid.reorient(unused.affine).matches(unused)
        if _shares_lattice(grid, unused) and (
            has_same_voxels or is_from_nibabel or not _shares_lattice(grid, scan.grid)
        ):
            return grid.transform(scan.grid.affine @ unused.inverse)
    return grid


def _shares_lattice(grid: Grid, other: Grid) -> bool:
    """Whether `grid` could be a cropped, padded or reoriented copy of `other`."""
    matrix = other.inverse @ grid.affine
    return np.allclose(matrix, np.rint(matrix), rtol=0, atol=1e-3)
