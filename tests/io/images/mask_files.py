"""A small oblique scan with a tumor, and its mask as clinics and editors save it. Arrays are indexed (i, j, k)."""

import nibabel as nib
import numpy as np
import pydicom
from phantom import build_centered_affine, build_rigid_affine
from pydicom import uid

from regpipe.io.session import read_session

SHAPE = (30, 26, 18)
AFFINE = build_centered_affine(SHAPE, build_rigid_affine((20, -10, 35))[:3, :3] @ np.diag([-1, 1.5, 2.5]), (9, -20, 30))
LPS_AFFINE = np.diag([-1, -1, 1, 1]) @ AFFINE
INTENSITIES = np.random.default_rng(0).integers(100, 900, SHAPE).astype("i2")
SCAN = nib.Nifti1Image(INTENSITIES, AFFINE)


def build_ellipsoid(center, radii):
    return (((np.indices(SHAPE).T - center) / radii) ** 2).sum(axis=-1).T < 1


CORE, FOCUS = build_ellipsoid((12, 11, 6), (5, 4, 2.5)), build_ellipsoid((22, 18, 15), (3, 3, 0.9))
TUMOR = build_ellipsoid((13, 11, 6), (9, 7.5, 4.6)) | FOCUS
EDEMA = TUMOR & ~CORE


def read_tumor_mask(source, scan=SCAN):
    return read_session({"flair": scan, "tumor_mask": source}).tumor_mask.data.T


def build_item(**tags):
    item = pydicom.Dataset()
    item.update(tags)
    return item


def get_position(*index):
    return nib.affines.apply_affine(LPS_AFFINE, index).round(4).tolist()


ORIENTATION = (LPS_AFFINE[:3, :2] / [1, 1.5]).T.ravel().round(6).tolist()
PIXEL_SPACING = [1.5, 1]


def write_object(path, sop_class, **tags):
    dataset = build_item(SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(entropy_srcs=[path.name]), **tags)
    dataset.save_as(path, implicit_vr=True, enforce_file_format=True)
    return path


def describe_pixels(frames):
    """The tags of (frames, rows, columns) values."""
    bit_count = 1 if frames.dtype == bool else 8 * frames.itemsize
    data = (np.packbits(frames, bitorder="little") if bit_count == 1 else frames).tobytes()
    sizes = dict(zip(("NumberOfFrames", "Rows", "Columns"), frames.shape, strict=True))
    bits = {"BitsAllocated": bit_count, "BitsStored": bit_count, "HighBit": bit_count - 1, "PixelRepresentation": 0}
    return sizes | bits | {"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2", "PixelData": data}


def write_segmentation(path, segments, measures=None, windows=None, **tags):
    """A SEG of arrays by name, with shuffled frames and no empty ones. `windows` are each array's (i, j) slices."""
    frames = []
    for number, segment in enumerate(segments.values(), 1):
        i, j = windows[number - 1] if windows else np.s_[0:, 0:]
        for k in np.flatnonzero(segment.any(axis=(0, 1))).tolist() or [0]:
            item = build_item(
                PlanePositionSequence=[build_item(ImagePositionPatient=get_position(i.start, j.start, k))],
                SegmentIdentificationSequence=[build_item(ReferencedSegmentNumber=number)],
            )
            frames.append((item, segment[i, j, k].T))
    frames = [frames[index] for index in np.random.default_rng(0).permutation(len(frames))]
    pixels = np.array([values for _, values in frames])
    measures = {"SpacingBetweenSlices": 2.5} if measures is None else measures
    shared = build_item(
        PlaneOrientationSequence=[build_item(ImageOrientationPatient=ORIENTATION)],
        PixelMeasuresSequence=[build_item(PixelSpacing=PIXEL_SPACING, **measures)],
    )
    defaults = {
        "Modality": "SEG",
        "SegmentationType": "BINARY" if pixels.dtype == bool else "FRACTIONAL",
        "SegmentSequence": [build_item(SegmentNumber=n, SegmentLabel=name) for n, name in enumerate(segments, 1)],
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": [item for item, _ in frames],
    }
    return write_object(path, uid.SegmentationStorage, **defaults | describe_pixels(pixels) | tags)


def write_structure_set(path, regions, frame_of_reference="1.2.3"):
    """An RTSTRUCT of lists of (n, 3) LPS contours by name. A contour of one point is of the type POINT."""

    def build_contour(points):
        kind = "POINT" if len(points) == 1 else "CLOSED_PLANAR"
        return build_item(ContourGeometricType=kind, ContourData=np.round(points, 3).ravel().tolist())

    descriptions = [
        build_item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=frame_of_reference)
        for number, name in enumerate(regions, 1)
    ]
    contours = [
        build_item(ReferencedROINumber=number, ContourSequence=list(map(build_contour, polygons)))
        for number, polygons in enumerate(regions.values(), 1)
    ]
    tags = {"StructureSetROISequence": descriptions, "ROIContourSequence": contours[::-1]}
    return write_object(path, uid.RTStructureSetStorage, Modality="RTSTRUCT", **tags)
