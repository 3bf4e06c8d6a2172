"""Reading the one object that a DICOM file or directory holds: a series, a segmentation, a structure set or a dose."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pydicom import Dataset, uid

from regpipe.core.grid import Grid
from regpipe.core.volume import Volume
from regpipe.errors import InputError
from regpipe.io.images.dicom.dose import read_dose
from regpipe.io.images.dicom.files import hide_tag_values, list_dicom_files, read_dataset
from regpipe.io.images.dicom.segmentation import read_segmentation
from regpipe.io.images.dicom.series import read_series
from regpipe.io.images.dicom.structure_set import read_structure_set
from regpipe.io.images.structures import Structures

_SERIES, _MASK, _DOSE = "series", "segmentations or structure sets", "RT doses"


def read_dicom(path: Path, on_warning: Callable[[str], None], scan_grid: Grid | None) -> Volume | Structures:
    """Arguments are as for `read_content`."""
    with hide_tag_values():
        kind, headers = _select_files(path, is_mask=scan_grid is not None)
        file, header = next(iter(headers.items()))
        if kind == _DOSE:
            return read_dose(file, header, on_warning)
        if kind == _MASK:
            is_segmentation = "SegmentSequence" in header
            structures = read_segmentation(file, header) if is_segmentation else read_structure_set(header, scan_grid)
            return replace(structures, read_fractions=hide_tag_values()(structures.read_fractions))
        if path.is_file() and int(header.get("NumberOfFrames") or 1) == 1:
            raise InputError("is one DICOM file; give the directory of its series")
    return read_series(headers, on_warning)


def read_frames_of_reference(path: Path, is_mask: bool) -> set[str]:
    """The UIDs of the coordinate systems of the object that `read_dicom` reads."""
    with hide_tag_values():
        headers = _select_files(path, is_mask)[1].values()
        regions = [region for header in headers for region in header.get("StructureSetROISequence", ())]
        values = [region.get("ReferencedFrameOfReferenceUID") for region in regions]
        return set(filter(None, values or (header.get("FrameOfReferenceUID") for header in headers)))


def _select_files(path: Path, is_mask: bool) -> tuple[str, dict[Path, Dataset]]:
    """The kind of object to read, and its headers. Exports often put a series and its derived objects together."""
    headers: dict[str, dict[Path, Dataset]] = defaultdict(dict)
    files = list_dicom_files(path)
    for file in files:
        header = read_dataset(file)
        if kind := _get_kind(header):
            headers[kind][file] = header
    if not files and path.is_file():
        raise InputError("is not an image in NIfTI (.nii, .nii.gz), MGZ, NRRD, MetaImage or DICOM format")
    if not headers:
        raise InputError(f"is a {'directory' if path.is_dir() else 'DICOM file'} with no DICOM image in it")
    kind = next(filter(headers.__contains__, (_MASK, _SERIES, _DOSE) if is_mask else (_SERIES, _DOSE, _MASK)))
    if kind == _SERIES:
        if _DOSE in headers and all(header.get("Modality") != "MR" for header in headers[kind].values()):
            raise InputError("contains both an image series and an RT dose; give the dose's file")
    elif (count := len({header.get("SOPInstanceUID", file) for file, header in headers[kind].items()})) > 1:
        raise InputError(f"contains {count} {kind}; give the file of one")
    return kind, headers[kind]


def _get_kind(header: Dataset) -> str | None:
    """None for an object without voxels, such as a report, a plan or a DICOMDIR."""
    sop_class = uid.UID(header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID") or "")
    if sop_class in (uid.SegmentationStorage, uid.RTStructureSetStorage) or header.get("Modality") == "SEG":
        return _MASK
    if sop_class == uid.RTDoseStorage:
        return _DOSE if "Rows" in header else None  # it may hold only dose-volume histograms
    return _SERIES if "Rows" in header or sop_class.name.endswith("MR Image Storage") else None  # may be truncated
