"""Reading a DICOM image series.

dcm2niix decodes the vendors' pixel formats. It accepts incomplete series, substitutes a missing geometry and takes the
slice spacing from one gap, so positions come from the headers. Its output can identify the subject, and is discarded.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import dcm2niix
import nibabel as nib
import numpy as np
from pydicom import Dataset

from regpipe.core.affine import apply_affine
from regpipe.core.labels import is_label_map
from regpipe.core.tools import run_tool
from regpipe.core.volume import Volume
from regpipe.errors import InputError, ToolError
from regpipe.io.images.dicom.files import (
    DAMAGED_MESSAGE,
    has_preamble,
    hide_tag_values,
    read_dataset,
)
from regpipe.io.images.dicom.planes import (
    MAX_GAP_RATIO,
    POSITION_TOLERANCE,
    SAME_PLANE_MM,
    build_axes,
    get_frame_attributes,
    get_slice_measures,
    is_evenly_spaced,
    stack_planes,
)
from regpipe.io.images.header import check_dtype, check_shape

MIN_SLICES = 8  # shorter series count as localizers
_TIMEOUT_S = 600
# No defaults file, no sidecar, no compression, and the axes as they were acquired.
_DCM2NIIX_OPTIONS = ("-g", "i", "-b", "n", "-z", "n", "-x", "i", "-f", "image")
_SLICE_COUNT_KEYWORDS = ("ImagesInAcquisition", "NumberOfSlices", "NumberOfSeriesRelatedInstances")


@dataclass(frozen=True)
class _Slice:
    """`position` and `orientation` are in LPS. They and `spacing` are empty if the header lacks them.

    The other numbers are 0 if it lacks them. `instance_number` is 0 for a frame of a multi-frame file too.
    """

    path: Path
    instance_uid: str
    series_uid: str
    series_number: str
    size: tuple[int, int]
    is_localizer: bool
    instance_number: int
    declared_count: int
    declared_gap_mm: float
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    spacing: tuple[float, ...]

    @property
    def normal_axis(self) -> int:
        if len(self.orientation) != 6:
            return 0
        return int(abs(np.cross(self.orientation[:3], self.orientation[3:])).argmax())


def read_series(headers: Mapping[Path, Dataset], on_warning: Callable[[str], None]) -> Volume:
    """The one volume among the image files with these `headers`."""
    with hide_tag_values():
        # Exports often contain duplicate files.
        slices = {(s.instance_uid, s.position): s for item in headers.items() for s in _list_slices(*item)}
    stack = _select_stack(list(slices.values()), on_warning)
    check_shape((*stack[0].size, len(stack)))
    points = _validate_positions(stack)
    if cause := _explain_missing_slices(stack, points):
        on_warning(f"the DICOM series seems incomplete: {cause}")

    planes, axes = _decode_pixels(stack)
    axes[:3, 2] /= np.linalg.norm(axes[:3, 2])
    offsets = np.sort(apply_affine(np.linalg.inv(axes), points.T)[2])
    if not (is_even := is_evenly_spaced(offsets)):
        on_warning(f"its slices are unevenly spaced ({_format_gaps(np.diff(offsets))}), and are resampled")
    return Volume(*stack_planes(planes, offsets, axes, use_nearest=not is_even and is_label_map(planes)))


def _list_slices(path: Path, header: Dataset) -> list[_Slice]:
    """One slice for a classic file, and many for an enhanced one."""
    size, frame_count = (int(header.Columns), int(header.Rows)), int(header.get("NumberOfFrames") or 1)
    check_shape((*size, max(frame_count, 2)))
    frames = header.get("PerFrameFunctionalGroupsSequence") or [header]
    gap, thickness = get_slice_measures(header, frames[0])
    shared = (
        path,
        str(header.get("SOPInstanceUID", path)),
        str(header.get("SeriesInstanceUID")),
        str(int(header.get("SeriesNumber") or 0)),
        size,
        "LOCALIZER" in (header.get("ImageType") or ()),
        int(header.get("InstanceNumber") or 0) if frame_count == 1 else 0,
        max(int(header.get(keyword) or 0) for keyword in _SLICE_COUNT_KEYWORDS),
        gap and max(gap, thickness),  # some scanners store the space between the slices' faces
    )
    return [_Slice(*shared, *get_frame_attributes(header, frame)) for frame in frames]


def _select_stack(slices: list[_Slice], on_warning: Callable[[str], None]) -> list[_Slice]:
    """The slices of the one volume. Localizers are ignored, even if they share its series UID."""
    stacks = defaultdict(list)
    for header in slices:
        stacks[header.series_uid, header.is_localizer, header.normal_axis].append(header)
    volumes = [stack for stack in stacks.values() if len(stack) >= MIN_SLICES and not stack[0].is_localizer]
    if not volumes:
        raise InputError(f"contains only a localizer, or a series of under {MIN_SLICES} slices")
    if len(volumes) > 1:
        series_list = ", ".join(sorted(stack[0].series_number for stack in volumes))
        raise InputError(f"contains {len(volumes)} DICOM series (numbers {series_list}); put each in its own directory")
    if ignored_count := len(slices) - len(volumes[0]):
        on_warning(f"{ignored_count} localizer or single images are not part of the series, and are ignored")
    return volumes[0]


def _validate_positions(stack: list[_Slice]) -> np.ndarray:
    """The (n, 3) RAS positions of the slices, sorted along their normal."""
    axes, points = build_axes([(header.position, header.orientation, header.spacing) for header in stack])
    if len({header.size for header in stack}) > 1:
        raise InputError("its slices differ in size")
    normal = axes[:3, 2]
    points = points[np.argsort(points @ normal)]
    gaps = np.diff(points @ normal)
    if gaps.min() < SAME_PLANE_MM:
        raise InputError("contains several images at one position, such as echoes or repeats, but one volume is needed")
    if gaps.max() > MAX_GAP_RATIO * gaps.min():
        raise InputError(f"slices are missing or unevenly spaced ({_format_gaps(gaps)})")
    if np.linalg.norm(np.cross(points - points[0], normal), axis=1).max() > POSITION_TOLERANCE * gaps.min():
        raise InputError("its slices are not stacked along their normal, as with a gantry tilt")
    return points


def _explain_missing_slices(stack: list[_Slice], points: np.ndarray) -> str | None:
    """The evidence, if any, that slices are missing where they leave no uneven gap."""
    count, numbers = len(stack), sorted(header.instance_number for header in stack)
    if (declared_count := max(header.declared_count for header in stack)) > count:
        return f"it has {count} slices, but its headers declare {declared_count}"
    gap, declared_gap = np.linalg.norm(points[-1] - points[0]) / (count - 1), stack[0].declared_gap_mm
    if declared_gap and gap > MAX_GAP_RATIO * declared_gap:
        return f"its slices are {gap:.3g} mm apart, but SpacingBetweenSlices is {declared_gap:.3g} mm"
    # A leading localizer takes the first number, and an earlier echo a multiple of the slice count.
    if numbers[0] > 2 and (numbers[0] - 1) % count and numbers[-1] - numbers[0] == count - 1:
        return f"InstanceNumber starts at {numbers[0]}, so slices may be missing from one end"
    return None


def _decode_pixels(stack: list[_Slice]) -> tuple[np.ndarray, np.ndarray]:
    """The (n, rows, columns) planes in spatial order, and a RAS affine whose slice spacing is not reliable."""
    with TemporaryDirectory(prefix="regpipe-") as name:
        work_directory = Path(name)
        for index, path in enumerate(dict.fromkeys(header.path for header in stack)):
            if has_preamble(path):
                (work_directory / f"{index}.dcm").symlink_to(path.absolute())
            else:
                with hide_tag_values():
                    dataset = read_dataset(path, with_pixels=True)
                    dataset.save_as(work_directory / f"{index}.dcm", enforce_file_format=True)
        try:
            run_tool("dcm2niix", [dcm2niix.bin, *_DCM2NIIX_OPTIONS, "-o", ".", "."], work_directory, timeout=_TIMEOUT_S)
        except ToolError:
            raise InputError(DAMAGED_MESSAGE) from None
        # For uneven slices, dcm2niix adds a resampled copy.
        images = [nib.load(path, mmap=False) for path in work_directory.glob("*.nii") if "_Eq_" not in path.name]
        if len(images) != 1 or images[0].shape[2:] != (len(stack),):
            raise InputError("its slices do not form one volume; they may differ in echo, size or image type")
        check_dtype(images[0].get_data_dtype())
        return np.nan_to_num(np.asarray(images[0].dataobj).T, posinf=0, neginf=0), images[0].affine


def _format_gaps(gaps: np.ndarray) -> str:
    return f"gaps of {gaps.min():.3g} to {gaps.max():.3g} mm"
