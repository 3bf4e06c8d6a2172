"""Reading RT Dose objects."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from pydicom import Dataset

from regpipe.core.volume import Volume
from regpipe.errors import InputError
from regpipe.io.images.dicom.files import read_frames
from regpipe.io.images.dicom.planes import SAME_PLANE_MM, build_axes, get_frame_attributes, stack_planes
from regpipe.io.images.header import check_shape

_WHOLE_PLAN_TYPES = ("PLAN", "MULTI_PLAN", "RECORD")


def read_dose(path: Path, header: Dataset, on_warning: Callable[[str], None]) -> Volume:
    """The dose in Gy, as float32."""
    check_shape((header.Columns, header.Rows, int(header.get("NumberOfFrames") or 1)))
    if header.get("DoseUnits") != "GY":
        raise InputError("is an RT dose whose DoseUnits are not GY; export the absolute dose")
    if not header.get("DoseGridScaling") or not header.get("GridFrameOffsetVector"):
        raise InputError("is an RT dose without DoseGridScaling or GridFrameOffsetVector")
    if header.get("DoseSummationType", "PLAN") not in _WHOLE_PLAN_TYPES:
        on_warning("is the dose of a part of a plan, such as one beam or fraction (DoseSummationType)")
    axes, _ = build_axes([get_frame_attributes(header, header)])
    # The standard allows offsets from the first frame, and absolute coordinates.
    offsets = np.array(header.GridFrameOffsetVector, float)
    offsets -= offsets[0]
    order, frames = np.argsort(offsets), read_frames(path)
    if len(offsets) != len(frames) or np.diff(offsets[order]).min() < SAME_PLANE_MM:
        raise InputError(f"its GridFrameOffsetVector does not give {len(frames)} distinct positions")
    return Volume(
        *stack_planes((frames[order] * float(header.DoseGridScaling)).astype(np.float32), offsets[order], axes)
    )
