"""DICOM segmentations, structure sets and doses."""

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK
from dicom_series import write_series
from hypothesis import given
from hypothesis import strategies as st
from mask_files import (
    AFFINE,
    CORE,
    EDEMA,
    FOCUS,
    INTENSITIES,
    LPS_AFFINE,
    ORIENTATION,
    PIXEL_SPACING,
    SCAN,
    SHAPE,
    TUMOR,
    build_item,
    describe_pixels,
    get_position,
    read_tumor_mask,
    write_object,
    write_segmentation,
    write_structure_set,
)
from phantom import build_rigid_affine
from pydicom import uid
from skimage import measure

from regpipe import InputError
from regpipe.core.affine import apply_affine
from regpipe.io.images.dicom.structure_set import rasterize_polygons
from regpipe.io.images.itk import RAS_TO_LPS
from regpipe.io.images.reader import read_image, read_volume
from regpipe.io.session import read_session


@pytest.mark.parametrize("measures", [{"SpacingBetweenSlices": -2.5}, {"SliceThickness": 1}, {}], ids=str)
def test_omitted_frames_are_empty(tmp_path, measures):
    path = write_segmentation(tmp_path / "seg", {"Edema": EDEMA, "Necrotic core": CORE}, measures)
    np.testing.assert_array_equal(read_tumor_mask(path), TUMOR)


@pytest.mark.parametrize("slices", [[], [6], [4, 8], [2, 4, 6, 8]], ids=str)
def test_isolated_frames_keep_their_thickness(tmp_path, slices):
    mask = TUMOR & np.isin(np.arange(SHAPE[2]), slices)
    np.testing.assert_array_equal(read_tumor_mask(write_segmentation(tmp_path / "seg.dcm", {"A": mask})), mask)


def test_frames_may_be_cropped_differently(tmp_path):
    windows = [np.s_[5:20, 4:17], np.s_[14:29, 12:25]]
    path = write_segmentation(tmp_path / "seg.dcm", {"Lesion 1": CORE, "Lesion 2": FOCUS}, windows=windows)
    np.testing.assert_array_equal(read_tumor_mask(path), CORE | FOCUS)


@pytest.mark.parametrize(
    ("segments", "maximum"),
    [
        ({"Tumor": np.where(TUMOR, 51, 49)}, 100),
        ({"Tumor": TUMOR * 1}, 255),
        ({"Edema": TUMOR * 100, "Enhancing": np.where(TUMOR, 90, 110)}, 255),
        ({"WT": TUMOR * 250, "TC": np.where(CORE, 250, 100), "ET": np.where(CORE, 250, 100)}, 255),
    ],
    ids=["threshold", "binary values", "disjoint", "nested"],
)
def test_fractional_segments_are_thresholded_at_one_half(tmp_path, segments, maximum):
    segments = {name: values.astype("u1") for name, values in segments.items()}
    path = write_segmentation(tmp_path / "seg.dcm", segments, MaximumFractionalValue=maximum)
    np.testing.assert_array_equal(read_tumor_mask(path), TUMOR)


def test_label_map_segmentation_is_read(tmp_path):
    names = {0: "Background", 3: "Brain", 7: "Tumor"}
    segments = [build_item(SegmentNumber=number, SegmentLabel=name) for number, name in names.items()]
    labels = {"labels": np.where(TUMOR, 7, 3).astype("u1")}
    path = write_segmentation(tmp_path / "seg.dcm", labels, SegmentationType="LABELMAP", SegmentSequence=segments)
    np.testing.assert_array_equal(read_tumor_mask(f"{path}::Tumor"), TUMOR)


@pytest.mark.parametrize("other", ["Resection cavity", "Ventricles", "Tumor bed", "GTV+5mm", "Non-tumor", "WM lesion"])
def test_segments_that_may_not_be_tumor_need_a_selection(tmp_path, other):
    path = write_segmentation(tmp_path / "seg.dcm", {"Abnormal enhancement": CORE, other: EDEMA})
    with pytest.raises(InputError, match=r"seg.dcm: has the structures 1 'Abnormal enhancement', 2 '.*::NAME"):
        read_tumor_mask(path)
    np.testing.assert_array_equal(read_tumor_mask(f"{path}::abnormal enhancement"), CORE)
    np.testing.assert_array_equal(read_tumor_mask(f"{path}::1::{other}"), TUMOR)


def test_segment_numbers_are_labels_but_imply_no_label_scheme(tmp_path):
    path = write_segmentation(tmp_path / "seg.dcm", {"Core": CORE, "Whole tumor": TUMOR, "Lesion": FOCUS})
    files = {"flair": SCAN, "tumor_mask": path, "labels": path}
    session = read_session(files)
    np.testing.assert_array_equal(session.tissue_labels.data.T, np.select([CORE, FOCUS, TUMOR], [1, 3, 2]))
    assert session.tumor_labels is None
    session = read_session(files, label_scheme="1=cavity,2=edema,3=enhancing")
    np.testing.assert_array_equal(session.tumor_mask.data.T, EDEMA)
    assert read_volume(f"{path}::Core").nonzero_ml == pytest.approx(CORE.sum() * 3.75e-3, rel=1e-4)


def test_frames_that_start_on_a_byte_are_not_shifted(tmp_path):
    dataset = pydicom.dcmread(path := write_segmentation(tmp_path / "seg.dcm", {"Tumor": TUMOR}))
    dataset.PixelData = b"".join(np.packbits(frame, bitorder="little").tobytes() for frame in dataset.pixel_array)
    dataset.save_as(path)
    np.testing.assert_array_equal(read_tumor_mask(path), TUMOR)


def test_part_of_a_concatenation_is_rejected(tmp_path):
    with pytest.raises(InputError, match="one part of a concatenated"):
        read_tumor_mask(write_segmentation(tmp_path / "seg.dcm", {"Tumor": TUMOR}, ConcatenationUID="1.2"))


def test_truncated_segmentation_is_rejected(tmp_path):
    path = write_segmentation(tmp_path / "seg.dcm", {"Tumor": TUMOR})
    for size in (400, path.stat().st_size - 100):
        (tmp_path / "cut.dcm").write_bytes(path.read_bytes()[:size])
        with pytest.raises(InputError, match=r"cut\.dcm: .*truncated"):
            read_tumor_mask(tmp_path / "cut.dcm")


def trace_contours(mask, axis=2):
    """scikit-image's outlines of each slice along `axis`, holes included, in LPS."""
    return [
        nib.affines.apply_affine(LPS_AFFINE, np.insert(outline, axis, index, axis=1))
        for index in range(mask.shape[axis])
        for outline in measure.find_contours(np.take(mask, index, axis), 0.5)
    ]


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("mask", [EDEMA, FOCUS], ids=["hole and second focus", "one slice"])
def test_contours_on_the_scans_slices_give_back_their_voxels(tmp_path, mask, axis):
    contours = trace_contours(mask, axis)
    regions = {"Isocenter": [[get_position(3, 3, 3)]], "Target": [*contours, contours[0]]}
    np.testing.assert_array_equal(read_tumor_mask(write_structure_set(tmp_path / "rs.dcm", regions)), mask)


@pytest.mark.parametrize("offsets", [np.arange(-10.5, 11), np.arange(-10, 11, 2), np.r_[-10:0:2, 0:11]], ids=len)
def test_contours_oblique_to_the_scan_give_the_volume_of_their_sphere(tmp_path, offsets):
    angles, center = np.linspace(0, 2 * np.pi, 90, endpoint=False), get_position(14.2, 12.3, 8.6)
    circle = np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    pose = build_rigid_affine((5, 12, 0), center)
    contours = [nib.affines.apply_affine(pose, np.sqrt(11**2 - z**2) * circle + [0, 0, z]) for z in offsets]
    mask = read_session(
        {"flair": SCAN, "tumor_mask": write_structure_set(tmp_path / "rs", {"GTV": contours})}
    ).tumor_mask
    assert mask.nonzero_ml == pytest.approx(4 / 3 * np.pi * 1.1**3, rel=0.02)
    np.testing.assert_allclose(mask.centroid * RAS_TO_LPS, center, atol=0.15)


@given(st.integers(0, 10**6), st.integers(3, 12))
def test_rasterization_matches_scikit_image(seed, vertex_count):
    polygon = np.random.default_rng(seed).uniform(0, [[16], [11]], (2, vertex_count))
    expected = measure.grid_points_in_poly((12, 17), polygon[::-1].T)
    np.testing.assert_array_equal(rasterize_polygons([polygon], (12, 17)), expected)


def test_one_of_several_regions_must_be_selected(tmp_path):
    regions = {"GTV 60/30": trace_contours(CORE), "GTV2": trace_contours(FOCUS), "GTV old": []}
    path = write_structure_set(tmp_path / "rs.dcm", regions)
    with pytest.raises(InputError, match="has the structures 1 'GTV 60/30', 2 'GTV2', 3 'GTV old'"):
        read_tumor_mask(path)
    with pytest.raises(InputError, match=r"has no structure named 'GTV'; .* 2 'GTV2'"):
        read_tumor_mask(f"{path}::GTV")
    np.testing.assert_array_equal(read_tumor_mask(f"{tmp_path}::GTV 60/30::GTV2"), CORE | FOCUS)
    assert not read_tumor_mask(f"{path}::GTV old").any()


def test_a_planning_volume_is_not_the_tumor_by_default(tmp_path):
    path = write_structure_set(tmp_path / "rs.dcm", {"PTV_60": trace_contours(CORE)})
    with pytest.raises(InputError, match="has the structures 1 'PTV_60'"):
        read_tumor_mask(path)


def test_one_export_directory_gives_the_scan_and_its_mask(tmp_path):
    write_series(tmp_path, INTENSITIES, AFFINE, FrameOfReferenceUID="1.2.3")
    write_structure_set(tmp_path / "rs.dcm", {"GTV": trace_contours(TUMOR)})
    session = read_session({"flair": tmp_path, "tumor_mask": tmp_path})
    assert session.tumor_mask.data.sum() == TUMOR.sum()
    assert session.image.data[session.tumor_mask.data].sum() == INTENSITIES[TUMOR].sum()
    assert not session.issues

    path = write_structure_set(tmp_path / "ct.dcm", {"GTV": trace_contours(TUMOR)}, frame_of_reference="1.2.4")
    with pytest.raises(InputError, match=r"ct\.dcm: has another DICOM frame of reference"):
        read_tumor_mask(path, tmp_path)
    with pytest.raises(InputError, match="contains 2 segmentations or structure sets"):
        read_tumor_mask(tmp_path)


def write_dose(path, offsets, **tags):
    """The dose is 20 Gy plus a linear function of the scan's indices."""
    k, j, i = np.indices((len(offsets), 7, 9))
    heights = np.sign(np.linalg.det(AFFINE)) * (np.array(offsets) - offsets[0]) / 2.5
    stored = np.rint(1e5 * (20 + 0.3 * i + 0.7 * j + heights[k])).astype("u4")
    defaults = {"DoseUnits": "GY", "DoseGridScaling": 1e-5, "DoseSummationType": "PLAN", "Modality": "RTDOSE"}
    geometry = {"ImagePositionPatient": get_position(0, 0, 0), "ImageOrientationPatient": ORIENTATION}
    geometry |= {"PixelSpacing": PIXEL_SPACING, "GridFrameOffsetVector": offsets, "FrameIncrementPointer": 0x3004000C}
    return write_object(path, uid.RTDoseStorage, **defaults | geometry | describe_pixels(stored) | tags)


@pytest.mark.parametrize("offsets", [[0, 3, 6, 9], [0, -3, -6], [41, 44, 47], [0, 4, 5, 6, 9]], ids=str)
def test_dose_is_in_gray_at_each_frames_position(tmp_path, offsets):
    write_dose(tmp_path / "rd.dcm", offsets)
    dose = read_image(tmp_path)
    indices = apply_affine(np.linalg.inv(AFFINE), dose.grid.get_points())
    np.testing.assert_allclose(dose.data, 20 + np.tensordot([0.3, 0.7, 1], indices, 1), atol=1e-3)
    assert np.ptp(indices[2]) * 2.5 == pytest.approx(np.ptp(offsets), abs=1e-3)


def test_dose_matches_simpleitk(tmp_path):
    path = write_dose(tmp_path / "rd.dcm", [0, 3, 6, 9])
    dose, image = read_image(path), SimpleITK.ReadImage(path)
    np.testing.assert_allclose(dose.data, 1e-5 * SimpleITK.GetArrayFromImage(image), rtol=1e-6)
    point = RAS_TO_LPS * apply_affine(dose.grid.affine, [3, 2, 4])
    np.testing.assert_allclose(point, image.TransformIndexToPhysicalPoint((4, 2, 3)), atol=1e-3)


def test_dose_that_is_not_a_whole_plan_in_gray_is_reported(tmp_path, caplog):
    with pytest.raises(InputError, match="DoseUnits are not GY"):
        read_image(write_dose(tmp_path / "rd.dcm", [0, 3, 6], DoseUnits="RELATIVE"))
    read_image(write_dose(tmp_path / "rd.dcm", [0, 3, 6], DoseSummationType="BEAM"))
    assert "part of a plan" in caplog.text
    write_series(tmp_path, INTENSITIES, AFFINE, Modality="CT")
    with pytest.raises(InputError, match="both an image series and an RT dose"):
        read_image(tmp_path)
