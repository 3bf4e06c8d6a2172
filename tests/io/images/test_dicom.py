import os
import tempfile
import traceback

import numpy as np
import pydicom
import pytest
import SimpleITK
from dicom_series import PATIENT_NAME, write_series
from phantom import build_centered_affine, build_rigid_affine

from regpipe import InputError
from regpipe.core.affine import apply_affine
from regpipe.io.images.dicom import files
from regpipe.io.images.itk import RAS_TO_LPS
from regpipe.io.images.reader import is_itk_readable, read_image

DATA = np.random.default_rng(0).permutation(20 * 24 * 12).reshape(20, 24, 12)  # each value identifies its voxel


def build_affine(degrees=(10, -5, 15), slice_mm=3.5):
    return build_centered_affine(
        DATA.shape, build_rigid_affine(degrees)[:3, :3] @ np.diag([-1, 2, slice_mm]), (30, -20, 90)
    )


def write_default_series(directory, **options):
    return write_series(directory, DATA, build_affine(), **options)


def get_points_by_value(volume):
    """The RAS point of each voxel, in the order of their values."""
    return volume.grid.get_points().reshape(3, -1)[:, np.argsort(volume.data.ravel())]


def assert_series_geometry(directory, expected_affine=None):
    affine = build_affine() if expected_affine is None else expected_affine
    expected = apply_affine(affine, np.indices(DATA.shape)).reshape(3, -1)[:, np.argsort(DATA.ravel())]
    np.testing.assert_allclose(get_points_by_value(read_image(directory)), expected, atol=1e-3)


@pytest.fixture(autouse=True)
def leak_check(tmp_path_factory, monkeypatch):
    temporary_directory = tmp_path_factory.mktemp("tempdir")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    yield
    assert not list(temporary_directory.iterdir())


@pytest.mark.parametrize("degrees", [(10, -5, 15), (0, 85, 10), (95, 0, 5)], ids=["axial", "sagittal", "coronal"])
@pytest.mark.parametrize("slice_mm", [3.5, -3.5])
def test_voxel_positions_match_the_headers_and_simpleitk(tmp_path, degrees, slice_mm):
    write_series(tmp_path, DATA, build_affine(degrees, slice_mm))
    assert_series_geometry(tmp_path, build_affine(degrees, slice_mm))
    image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path)))
    points = (get_points_by_value(read_image(tmp_path)).T * RAS_TO_LPS)[::97]
    values = [image[image.TransformPhysicalPointToIndex(point.tolist())] for point in points]
    assert values == list(range(0, DATA.size, 97))
    assert not is_itk_readable(tmp_path)


def test_rescaling_duplicates_other_files_and_instance_numbers_keep_the_geometry(tmp_path):
    directory = tmp_path / "-it's 100% é"
    for subdirectory in ("a", "copy/of/a"):
        write_default_series(
            directory / subdirectory,
            RescaleSlope=2,
            RescaleIntercept=-7,
            edit=set_tags(InstanceNumber=lambda k: k * 5 % 12 + 1),
        )
    (directory / "README.txt").write_text("Exported")
    assert_series_geometry(directory)
    np.testing.assert_array_equal(np.sort(read_image(directory).data.ravel()), 2 * np.arange(DATA.size) - 7)


def test_enhanced_multiframe_file_is_read(tmp_path):
    def build_functional_group(**sequences):
        item = pydicom.Dataset()
        for name, tags in sequences.items():
            setattr(item, name, [pydicom.Dataset()])
            item[name][0].update(tags)
        return item

    slices = [pydicom.dcmread(path) for path in write_default_series(tmp_path / "classic")]
    enhanced = slices[0]
    enhanced.PerFrameFunctionalGroupsSequence = [
        build_functional_group(
            PlanePositionSequence={"ImagePositionPatient": dataset.pop("ImagePositionPatient").value}
        )
        for dataset in slices
    ]
    enhanced.SharedFunctionalGroupsSequence = [
        build_functional_group(
            PlaneOrientationSequence={"ImageOrientationPatient": enhanced.pop("ImageOrientationPatient").value},
            PixelMeasuresSequence={"PixelSpacing": enhanced.pop("PixelSpacing").value, "SliceThickness": 3.5},
        )
    ]
    enhanced.SOPClassUID = enhanced.file_meta.MediaStorageSOPClassUID = pydicom.uid.EnhancedMRImageStorage
    enhanced.set_pixel_data(DATA.T.astype("i2"), "MONOCHROME2", 16)
    (tmp_path / "enhanced").mkdir()
    enhanced.save_as(tmp_path / "enhanced" / "IM1")
    assert_series_geometry(tmp_path / "enhanced")
    assert_series_geometry(tmp_path / "enhanced" / "IM1")


def shift_slices(offsets_mm, slice_mm=3.5):
    """An `edit` that moves each slice along the slice axis."""
    direction = RAS_TO_LPS * build_affine(slice_mm=slice_mm)[:3, 2] / abs(slice_mm)

    def edit(dataset, k):
        dataset.ImagePositionPatient = (dataset.ImagePositionPatient + offsets_mm[k] * direction).round(6).tolist()

    return edit


@pytest.mark.parametrize("index", [0, 11])
def test_one_inexact_position_does_not_scale_the_volume(tmp_path, caplog, index):
    write_default_series(tmp_path, edit=shift_slices(0.25 * (np.arange(12) == index)))
    volume = read_image(tmp_path)
    assert volume.grid.spacing[0] == pytest.approx(3.5, rel=0.004)  # that gap alone is off by 7%
    np.testing.assert_array_equal(np.sort(volume.data.ravel()), np.arange(DATA.size))
    assert not caplog.text


@pytest.mark.parametrize("slice_mm", [3.5, -3.5])
@pytest.mark.parametrize("instance_step", [1, 5, 11], ids=["ascending", "shuffled", "descending"])
def test_uneven_slices_are_resampled(tmp_path, caplog, slice_mm, instance_step):
    """The intensity is a linear function of position, which linear interpolation reproduces."""
    offsets_mm, affine = np.cumsum([0, 0, 0, 0, 1.4, 1.4, 0, 0, 0.7, 1.4, 1.4, 0]), build_affine(slice_mm=slice_mm)
    i, j, k = np.indices(DATA.shape)
    data = np.rint(3 * i + 7 * j + 350 * k + 100 * offsets_mm[k])

    def edit(dataset, k):
        shift_slices(offsets_mm, slice_mm)(dataset, k)
        dataset.InstanceNumber = (k + 1) * instance_step % 13

    write_series(tmp_path, data, affine, edit=edit)
    volume = read_image(tmp_path)
    indices = apply_affine(np.linalg.inv(affine), volume.grid.get_points())
    np.testing.assert_allclose(volume.data, np.tensordot([3, 7, 350], indices, 1), atol=0.05)
    assert np.ptp(indices[2]) * 3.5 == pytest.approx(11 * 3.5 + 6.3, abs=1e-3)
    assert "unevenly spaced (gaps of 3.5 to 4.9 mm), and are resampled" in caplog.text


def test_uneven_label_series_keeps_its_values(tmp_path):
    write_series(tmp_path, 4 * (DATA % 2), build_affine(), edit=shift_slices(1.2 * (np.arange(12) > 5)))
    assert np.unique(read_image(tmp_path).data).tolist() == [0, 4]


@pytest.mark.parametrize(
    ("kept", "tags", "evidence"),
    [
        (slice(0, 17), {"ImagesInAcquisition": 20}, "has 17 slices, but its headers declare 20"),
        (slice(1, 20), {"ImagesInAcquisition": 20}, "has 19 slices, but its headers declare 20"),
        (slice(10, 20), {"ImagesInAcquisition": 20}, "has 10 slices, but its headers declare 20"),
        (slice(4, 20), {}, "InstanceNumber starts at 5"),
        (slice(0, 20, 2), {"SpacingBetweenSlices": 3.5}, "7 mm apart, but SpacingBetweenSlices is 3.5 mm"),
        (slice(0, 20), {"ImagesInAcquisition": 20, "SpacingBetweenSlices": 0.7}, None),
    ],
)
def test_incomplete_series_is_reported(tmp_path, kept, tags, evidence):
    paths = write_series(tmp_path, DATA.T.copy(), build_affine(), **tags)
    for path in set(paths) - set(paths[kept]):
        path.unlink()
    messages = []
    read_image(tmp_path, on_warning=messages.append)
    assert [evidence in message and "incomplete" in message for message in messages] == [True] * bool(evidence)


@pytest.mark.parametrize("encoding", ["implicit", "explicit", "big endian", "file meta"])
def test_files_without_a_preamble_are_read(tmp_path, encoding):
    for path in write_default_series(tmp_path):
        dataset = pydicom.Dataset(dict(pydicom.dcmread(path).items()))
        if encoding == "file meta":
            path.write_bytes(path.read_bytes()[132:])
            continue
        if encoding == "big endian":
            dataset.PixelData = np.frombuffer(dataset.PixelData, "i2").byteswap().tobytes()
        options = {"implicit_vr": encoding == "implicit", "little_endian": encoding != "big endian"}
        pydicom.dcmwrite(path, pydicom.Dataset({element.tag: element for element in dataset}), **options)
    assert_series_geometry(tmp_path)
    np.testing.assert_array_equal(np.sort(read_image(tmp_path).data.ravel()), np.arange(DATA.size))


def write_three_plane_localizer(directory):
    for plane, degrees in enumerate([(0, 0, 0), (90, 0, 0), (0, 90, 0)]):
        write_series(
            directory,
            DATA[..., :3],
            build_affine(degrees),
            number=1,
            edit=set_tags(SOPInstanceUID=lambda k, plane=plane: f"1.2.{plane}.{k}"),
        )


def set_tags(**tags):
    return lambda dataset, k: dataset.update({keyword: value(k) for keyword, value in tags.items()})


def test_localizers_are_ignored(tmp_path, caplog):
    write_default_series(tmp_path)
    write_three_plane_localizer(tmp_path)
    write_default_series(tmp_path, number=2, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series(tmp_path, DATA[..., :1], build_affine((90, 0, 0)), edit=set_tags(SOPInstanceUID=lambda k: "1.2.9"))
    assert_series_geometry(tmp_path)
    assert "22 localizer or single images" in caplog.text


def omit_tag(keyword):
    return lambda directory: write_default_series(directory, edit=lambda dataset, k: dataset.pop(keyword))


def write_two_echoes(directory):
    write_default_series(directory)
    write_default_series(directory, edit=set_tags(EchoNumbers=lambda k: 2, SOPInstanceUID=lambda k: f"1.2.{k}"))


INVALID_SERIES = [
    (lambda directory: (directory / "a.txt").write_text("hello"), "no DICOM image"),
    (
        lambda directory: (write_default_series(directory), write_default_series(directory / "t1", number=6)),
        r"2 DICOM series \(numbers 5, 6\)",
    ),
    (write_three_plane_localizer, "only a localizer"),
    (lambda directory: write_default_series(directory)[4].unlink(), r"slices are missing .*3.5 to 7 mm"),
    (lambda directory: os.truncate(write_default_series(directory)[-1], 1500), "truncated"),
    (lambda directory: os.truncate(write_default_series(directory)[-1], 400), "truncated"),
    (omit_tag("ImageOrientationPatient"), "left and right"),
    (omit_tag("ImagePositionPatient"), "left and right"),
    (omit_tag("PixelSpacing"), "pixel spacing"),
    (write_two_echoes, "several images at one position"),
    (
        lambda directory: write_default_series(
            directory, edit=set_tags(EchoNumbers=lambda k: 1 + k // 10, EchoTime=lambda k: 9 + k // 10 * 80)
        ),
        "one volume",
    ),
    (
        lambda directory: write_series(directory, DATA, build_affine() + np.outer([0, 1, 0, 0], [0, 0, 1, 0])),
        "not stacked along their normal",
    ),
    (
        lambda directory: write_default_series(directory, edit=set_tags(Rows=lambda k: 9000, Columns=lambda k: 9000)),
        "over the limit",
    ),
    (
        lambda directory: write_default_series(directory, edit=set_tags(NumberOfFrames=lambda k: 10**9)),
        "over the limit",
    ),
]


@pytest.mark.parametrize(("write_files", "cause"), INVALID_SERIES, ids=[cause for _, cause in INVALID_SERIES])
def test_invalid_directory_is_rejected_without_the_patient_name(tmp_path, capfd, write_files, cause):
    write_files(tmp_path)
    with pytest.raises(InputError, match=rf"^{tmp_path}: [^\n]*{cause}[^\n]*$") as error_info:
        read_image(tmp_path)
    assert PATIENT_NAME not in "".join([*traceback.format_exception(error_info.value), *capfd.readouterr()])


def test_single_file_and_oversized_directory_are_rejected(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="give the directory of its series"):
        read_image(write_default_series(tmp_path)[0])
    monkeypatch.setattr(files, "MAX_FILES", 11)
    with pytest.raises(InputError, match="contains over 11 files"):
        read_image(tmp_path)
