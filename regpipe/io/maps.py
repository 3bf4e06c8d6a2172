"""Reading the maps that a session's tumor is compared with: regions, a radiotherapy dose, a target volume, an atlas."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from regpipe.core.labels import classify_volume
from regpipe.core.progress import logger
from regpipe.core.resampling import resample_volume
from regpipe.core.volume import Volume
from regpipe.data.cohort import MAP_COLUMNS
from regpipe.data.session import ISODOSE_FRACTION, Session
from regpipe.errors import InputError
from regpipe.io.icbm import load_brain_mask
from regpipe.io.images.masks import ScanReference, check_frame_of_reference, read_label_map
from regpipe.io.images.reader import ImageSource, get_source_path, get_source_selection, prefix_errors, read_image
from regpipe.io.selection import SEPARATOR

_MAX_RELATIVE_DOSE = 2.5  # radiosurgery is prescribed to an isodose as low as 40% of the maximum
_MIN_FRACTION_ON_HEAD = 0.25  # a target's margin extends beyond a skull-stripped scan
_MAX_LABEL = 2**24  # above it, float32 does not hold every integer


def add_maps(session: Session, files: Mapping[str, ImageSource], prescribed_dose: float | None) -> Session:
    """Read those of `MAP_COLUMNS` that are in `files`. They stay on their own grids. `prescribed_dose` is in Gy."""
    maps: dict[str, Any] = {}
    scan = ScanReference(files[session.primary_column], session.image.grid)
    for column in filter(files.__contains__, MAP_COLUMNS):
        source = files[column]
        name = str(get_source_path(source) or f"{column} of {session.name}")
        with prefix_errors(name):
            check_frame_of_reference(source, scan.source)
        if column == "regions":
            volume = _convert_to_regions(read_image(source, name), name)
        elif column == "dose":
            volume = _convert_to_relative_dose(read_image(source, name), name, prescribed_dose)
        else:
            volume = _read_target(source, name, scan)
        maps[column] = volume
        region = volume.data >= ISODOSE_FRACTION if column == "dose" else volume.data != 0
        head = session.image.with_data(session.image.data != 0)
        _check_overlap(volume.with_data(region), head, name, "its session's scan")
    return replace(session, **maps) if maps else session


def read_atlas(source: ImageSource) -> Volume:
    """A label map in ICBM space."""
    name = str(get_source_path(source) or "atlas")
    atlas = _convert_to_regions(read_image(source, name), name)
    _check_overlap(atlas.with_data(atlas.data != 0), load_brain_mask(), name, "the ICBM template's brain")
    return atlas


def _convert_to_regions(volume: Volume, name: str) -> Volume:
    low, high = volume.data.min(), volume.data.max()
    if low < 0 or not 0 < high <= _MAX_LABEL or classify_volume(volume.data) == "intensities":
        raise InputError(
            f"{name}: has values from {low:g} to {high:g} that are not region labels; it needs integers from 1 to "
            f"{_MAX_LABEL} that form regions, and 0 elsewhere"
        )
    return volume.with_data(np.rint(volume.data).astype(np.int32))


def _convert_to_relative_dose(volume: Volume, name: str, prescribed_dose: float | None) -> Volume:
    maximum = volume.data.max()
    if not prescribed_dose:
        raise InputError(
            f"{name}: has doses up to {maximum:g}, but no prescription to take the isodose from; give "
            "--prescribed-dose (prescribed_dose in Python or as a samplesheet column)"
        )
    if not ISODOSE_FRACTION <= maximum / prescribed_dose <= _MAX_RELATIVE_DOSE:
        raise InputError(
            f"{name}: its maximum of {maximum:g} does not fit the prescribed dose of {prescribed_dose:g}; "
            "both must be of the whole treatment, and in one unit"
        )
    return volume.with_data(volume.data / np.float32(prescribed_dose))


def _read_target(source: ImageSource, name: str, scan: ScanReference) -> Volume:
    """The union of several structures would depend on which were exported, so they must be selected."""
    label_map = read_label_map(source, name, "target", scan, partial(logger.warning, "%s: %s", name))
    values = np.unique(label_map.labels.data[label_map.mask.data])
    if not len(values):
        raise InputError(f"{name}: has only zeros, so the target volume is empty")
    if len(values) > 1 and not get_source_selection(source):
        raise InputError(
            f"{name}: has {len(values)} values from {values[0]} to {values[-1]}, but a target volume is one mask; "
            f"select it as in FILE{SEPARATOR}{values[0]}"
        )
    return label_map.mask


def _check_overlap(region: Volume, head: Volume, name: str, head_name: str) -> None:
    """Both are masks. Only a map that is grossly in another space can be detected."""
    overlap_ml = head.with_data(resample_volume(region, head.grid).data & head.data).nonzero_ml
    if overlap_ml < _MIN_FRACTION_ON_HEAD * min(region.nonzero_ml, head.nonzero_ml):
        fraction = overlap_ml / region.nonzero_ml
        raise InputError(f"{name}: only {fraction:.0%} of it lies on {head_name}; it must be in that space")
