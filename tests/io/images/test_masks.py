"""Masks from editors and segmentation programs."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from mask_files import AFFINE, CORE, EDEMA, FOCUS, INTENSITIES, LPS_AFFINE, SCAN, SHAPE, TUMOR, read_tumor_mask
from phantom import build_rigid_affine
from scipy import ndimage

from regpipe import InputError
from regpipe.io.images.reader import is_itk_readable, read_image
from regpipe.io.session import read_session


def write_with_itk(path, data, start=(0, 0, 0), metadata=None):
    """Write (i, j, k) or (i, j, k, channel) `data` whose first voxel is the scan's `start`."""
    data = data.astype("u1") if data.dtype == bool else data
    image = SimpleITK.GetImageFromArray(data.swapaxes(0, 2), isVector=data.ndim == 4)
    spacing = np.linalg.norm(LPS_AFFINE[:3, :3], axis=0)
    image.SetSpacing(spacing)
    image.SetDirection((LPS_AFFINE[:3, :3] / spacing).ravel())
    image.SetOrigin(nib.affines.apply_affine(LPS_AFFINE, start))
    for key, value in (metadata or {}).items():
        image.SetMetaData(key, str(value))
    SimpleITK.WriteImage(image, path, useCompression=True)
    return path


def write_slicer_file(path, layers, segments, start=(0, 0, 0)):
    """`segments` are tuples of a name, a layer and a label value; old files have only names."""
    keys = ("Name", "Layer", "LabelValue")
    metadata = {
        f"Segment{index}_{key}": value
        for index, segment in enumerate(segments)
        for key, value in zip(keys, segment, strict=False)
    }
    write_with_itk(path, np.stack(layers, -1).astype("u1") if len(layers) > 1 else layers[0], start, metadata)
    path.write_bytes(path.read_bytes().replace(b"kinds: vector", b"kinds: list"))
    return path


@pytest.mark.parametrize("name", ["a.mha", "a.mhd"])
def test_metaimage_is_read(tmp_path, name):
    volume = read_image(write_with_itk(tmp_path / name, INTENSITIES))
    np.testing.assert_array_equal(volume.data.T, INTENSITIES)
    assert volume.grid.matches(read_image(SCAN).grid)
    assert is_itk_readable(tmp_path / name)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda content: content.replace(b"TransformMatrix", b"Comment"), "left and right"),
        (lambda content: content.replace(b"Offset", b"Comment"), "no Offset"),
        (lambda content: content.replace(b"30 26 18", b"9000 9000 9000"), "over the limit"),
        (lambda content: content.replace(b"30 26 18", b"30 26 19"), "truncated"),
        (lambda content: content[:-500], "truncated"),
        (lambda content: content[:-500] + bytes(500), "damaged"),
        (lambda content: b"subject,session\n", "not an image"),
    ],
)
def test_invalid_metaimage_is_rejected(tmp_path, corrupt, cause):
    path = write_with_itk(tmp_path / "a.mha", INTENSITIES)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=rf"a\.mha: .*{cause}"):
        read_image(path)


def test_slicer_segments_are_found_by_layer_and_label_value(tmp_path):
    layers = [(TUMOR + FOCUS * np.uint8(1))[3:, 2:], CORE[3:, 2:]]
    segments = [("Ödem", 0, 1), ("Core", 1, 1), ("Cavity", 0, 2)]
    path = write_slicer_file(tmp_path / "a.seg.nrrd", layers, segments, start=(3, 2, 0))
    with pytest.raises(InputError, match="has the structures 1 'Ödem', 2 'Core', 3 'Cavity'"):
        read_tumor_mask(path)
    np.testing.assert_array_equal(read_tumor_mask(f"{path}::Ödem"), TUMOR & ~FOCUS)
    np.testing.assert_array_equal(read_tumor_mask(f"{path}::Core::Cavity"), CORE | FOCUS)


@pytest.mark.parametrize(
    ("layers", "segments", "start", "expected"),
    [
        ([EDEMA, CORE], [("Segment_1",), ("Segment_2",)], (0, 0, 0), TUMOR),
        ([FOCUS[20:25, 16:21, 15:16]], [("Tumor", 0, 1)], (20, 16, 15), FOCUS),
        (
            [FOCUS[21:24, 18:19, 15:16]],
            [("Tumor", 0, 1)],
            (21, 18, 15),
            np.pad([[[1]]] * 3, [(21, 6), (18, 7), (15, 2)]),
        ),
        ([np.ones((1, 1, 1), bool)], [("Edema", 0, 1), ("Core", 1, 1)], (0, 0, 0), np.zeros(SHAPE)),
        ([TUMOR * np.uint8(5)], [("Tumor", 0, 1)], (0, 0, 0), TUMOR),
    ],
    ids=["without layer keys", "one slice", "3 mm", "empty", "stale header"],
)
def test_slicer_segmentation_is_a_mask(tmp_path, layers, segments, start, expected):
    path = write_slicer_file(tmp_path / "a.seg.nrrd", layers, segments, start)
    np.testing.assert_array_equal(read_tumor_mask(path), expected)


CHANNELS = {
    "disjoint": [EDEMA, CORE],
    "nested": [TUMOR * np.uint8(255), CORE * np.uint8(255), CORE & False],
    "one-hot": [~TUMOR, EDEMA, CORE],
    "softmax": [np.where(TUMOR, 0.3, 0.1), np.where(TUMOR, 0.3, 0.3), np.where(TUMOR, 0.4, 0.6)],
    "sigmoid": [np.where(TUMOR, 0.9, 0.4), np.where(CORE, 0.9, 0.3)],
}


@pytest.mark.parametrize("name", ["4d.nii.gz", "5d.nii.gz", "a.nrrd", "a.mha"])
@pytest.mark.parametrize("kind", CHANNELS)
def test_channels_are_merged(tmp_path, name, kind):
    channels = np.stack(CHANNELS[kind], -1)
    if name.startswith("4d"):
        nib.save(nib.Nifti1Image(channels.astype("f4"), AFFINE), tmp_path / name)
    else:
        write_with_itk(tmp_path / name, channels)
    np.testing.assert_array_equal(read_tumor_mask(tmp_path / name), TUMOR)
    with pytest.raises(InputError, match=f"contains {channels.shape[-1]} volumes"):
        read_image(tmp_path / name)


def test_channels_and_label_values_are_selected_by_number(tmp_path):
    for data in (np.stack([EDEMA, CORE], -1), EDEMA + 2 * CORE):
        path = write_with_itk(tmp_path / "a.nii", data.astype("u1"))
        np.testing.assert_array_equal(read_tumor_mask(f"{path}::2"), CORE)
        with pytest.raises(InputError, match="'GTV'"):
            read_tumor_mask(f"{path}::GTV")


def test_selected_label_values_imply_no_label_scheme(tmp_path):
    path = write_with_itk(tmp_path / "a.nii", np.select([FOCUS, CORE, TUMOR], [1, 4, 3]).astype("u1"))
    np.testing.assert_array_equal(read_tumor_mask(f"{path}::3::4"), TUMOR & ~FOCUS)


def test_channels_of_logits_are_rejected():
    with pytest.raises(InputError, match="values of -3 to 3, but each channel"):
        read_tumor_mask(nib.Nifti1Image(np.stack([6.0 * TUMOR - 3] * 2, -1), AFFINE))


def interpolate(labels, order=1):
    return ndimage.shift(labels.astype("f4"), (0.3, -0.4, 0.45), order=order)


@pytest.mark.parametrize(("label", "dtype"), [(2, "f4"), (100, "f4"), (255, "u1"), (4, "u1")])
def test_one_interpolated_label_is_thresholded_at_half_its_value(label, dtype):
    image = nib.Nifti1Image((interpolate(label * TUMOR) + 1e-4 * (dtype == "u1")).astype(dtype), AFFINE)
    session = read_session({"flair": SCAN, "tumor_mask": image})
    assert np.count_nonzero((interpolate(TUMOR) >= 0.5) != session.tumor_mask.data.T) < 0.005 * TUMOR.sum()
    assert session.issues[0].message.startswith(f"tumor mask: label {label} was interpolated,")


@pytest.mark.parametrize(("edema", "core"), [(2, 4), (4, 1), (1, 3)])
@pytest.mark.parametrize("order", [1, 3])
def test_several_interpolated_labels_are_rejected(edema, core, order):
    with pytest.raises(InputError, match="were several labels interpolated"):
        read_tumor_mask(nib.Nifti1Image(interpolate(edema * EDEMA + core * CORE, order), AFFINE))


@pytest.mark.parametrize("convert", [np.rint, np.floor])
def test_labels_that_were_interpolated_to_integers_are_reported(convert):
    labels = convert(interpolate(3 * (TUMOR & ~FOCUS) - CORE) + 1e-4).astype("u1")
    session = read_session({"flair": SCAN, "tumor_mask": nib.Nifti1Image(labels, AFFINE)})
    assert "interpolated and then rounded" in session.issues[0].message


def test_sound_masks_raise_no_issue(tmp_path):
    nib.save(nib.Nifti1Image(1.0 * TUMOR + 4 * CORE, AFFINE, dtype="u1"), tmp_path / "scaled.nii")
    thin_rim = TUMOR.astype("u1") + ndimage.binary_erosion(TUMOR)
    for source in (tmp_path / "scaled.nii", nib.Nifti1Image(thin_rim, AFFINE)):
        session = read_session({"flair": SCAN, "tumor_mask": source})
        np.testing.assert_array_equal(session.tumor_mask.data.T, TUMOR)
        assert not session.issues
    spline = interpolate(TUMOR, order=3)
    np.testing.assert_array_equal(read_tumor_mask(nib.Nifti1Image(spline, AFFINE)), spline >= 0.5)


def test_interpolated_tissue_labels_are_rejected():
    with pytest.raises(InputError, match="non-integer values; resample"):
        read_session({"flair": SCAN, "labels": nib.Nifti1Image(interpolate(TUMOR + 2 * CORE), AFFINE)})


def build_two_form_image(data, qform, sform, sform_code):
    image = nib.Nifti1Image(data, None)
    image.set_qform(qform, 1)
    image.set_sform(sform, sform_code)
    return image


@pytest.mark.parametrize(
    "sform",
    [build_rigid_affine((3, 0, 4), (8, 0, 1)) @ AFFINE, AFFINE @ build_rigid_affine(shift=(3, 2, 0))],
    ids=["rotated", "whole voxels"],
)
@pytest.mark.parametrize("sform_code", [1, 2])
def test_mask_follows_either_form_of_its_scan(tmp_path, sform, sform_code):
    scan_path, mask_path, data = tmp_path / "scan.nii", tmp_path / "mask.nii", TUMOR.astype("u1")
    nib.save(build_two_form_image(INTENSITIES, AFFINE, sform, sform_code), scan_path)
    from_nibabel = nib.Nifti1Image(data, nib.load(scan_path).affine)
    for mask in (
        from_nibabel,
        nib.as_closest_canonical(from_nibabel),
        from_nibabel.slicer[2:28, 3:, 1:],
        build_two_form_image(data, AFFINE, AFFINE, 1),
        build_two_form_image(data, np.diag([-1, 1.5, 2.5, 1]), sform, 2),
    ):
        nib.save(mask, mask_path)
        np.testing.assert_array_equal(read_tumor_mask(mask_path, scan_path), TUMOR)

    SimpleITK.WriteImage(SimpleITK.ReadImage(scan_path)[2:28, 3:, 1:] > 800, mask_path)
    np.testing.assert_array_equal(read_tumor_mask(mask_path, scan_path)[2:28, 3:, 1:], INTENSITIES[2:28, 3:, 1:] > 800)
