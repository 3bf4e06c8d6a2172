import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from phantom import build_centered_affine, build_rigid_affine

from regpipe import InputError
from regpipe.core.affine import apply_affine
from regpipe.io.images.itk import RAS_TO_LPS
from regpipe.io.images.nifti import write_image, write_quantized
from regpipe.io.images.reader import is_itk_readable, read_image

DATA = np.random.default_rng(0).uniform(0, 900, (5, 7, 6)).astype("f4")
AFFINE = build_centered_affine(
    DATA.shape, build_rigid_affine((20, -10, 35))[:3, :3] @ np.diag([-1, 2, 3.5]), (300, -200, 90)
)


def assert_matches_itk(path):
    volume, image = read_image(path), SimpleITK.ReadImage(path, SimpleITK.sitkFloat32)
    np.testing.assert_allclose(volume.data, SimpleITK.GetArrayFromImage(image), rtol=1e-6)
    point = RAS_TO_LPS * apply_affine(volume.grid.affine, [3, 2, 4])
    np.testing.assert_allclose(point, image.TransformIndexToPhysicalPoint((4, 2, 3)), atol=1e-3)
    assert is_itk_readable(path)


@pytest.mark.parametrize(
    ("qform_code", "sform_code", "qform_scale"),
    [(1, 0, 1), (0, 2, 1), (1, 1, 1), (1, 1, 1.1), (1, 2, 1.1), (2, 1, 1), (2, 4, 1)],
)
def test_qform_or_sform_is_selected_as_in_itk(tmp_path, qform_code, sform_code, qform_scale):
    image = nib.Nifti1Image(DATA, None)
    image.set_qform(build_rigid_affine(shift=(10, 0, 0)) @ AFFINE @ np.diag([1, 1, qform_scale, 1]), qform_code)
    image.set_sform(AFFINE, sform_code)
    nib.save(image, tmp_path / "a.nii.gz")
    assert_matches_itk(tmp_path / "a.nii.gz")


VOLUME_COUNTS = {"example4d.nii.gz": 2, "example_nifti2.nii.gz": 2, "functional.nii": 20, "test.mgz": 2}


def test_real_files_match_itk_or_are_rejected_as_4d(shared_directory):
    paths = sorted((shared_directory / "data" / "formats").iterdir())
    assert len(paths) > len(VOLUME_COUNTS)
    for path in paths:
        if path.name in VOLUME_COUNTS:
            with pytest.raises(InputError, match=f"{path.name}: contains {VOLUME_COUNTS[path.name]} volumes"):
                read_image(path)
        else:
            assert_matches_itk(path)


def test_written_volumes_round_trip_and_match_itk(tmp_path):
    volume = read_image(nib.Nifti1Image(DATA * (DATA > 100), AFFINE))
    for write, tolerance in ((write_image, 0), (write_quantized, 900 / 65000)):
        write(tmp_path / "a.nii.gz", volume)
        assert_matches_itk(tmp_path / "a.nii.gz")
        reloaded = read_image(tmp_path / "a.nii.gz")
        assert reloaded.grid.matches(volume.grid)
        assert abs(reloaded.data - volume.data).max() <= tolerance
        assert not reloaded.data[volume.data == 0].any()


def test_singleton_fourth_axis_and_non_finite_values_are_read_without_changing_the_input():
    voxels = np.asfortranarray(DATA[..., None]).copy(order="F")
    voxels[0, 0, 0], voxels[1, 0, 0] = np.nan, np.inf
    volume = read_image(nib.Nifti1Image(voxels, AFFINE))
    assert volume.data[0, 0, :3].tolist() == [0, 0, DATA[2, 0, 0]]
    assert np.isnan(voxels[0, 0, 0, 0])


def build_nifti(**fields):
    image = nib.Nifti1Image(DATA, AFFINE)
    raw = bytearray(image.to_bytes())
    for name, value in fields.items():
        image.header[name] = value
    raw[:348] = image.header.binaryblock
    return gzip.compress(bytes(raw))


@pytest.mark.parametrize(
    ("fields", "affine"),
    [
        ({"srow_x": AFFINE[0] + [0, 0.002, 0, 0]}, AFFINE + np.outer([1, 0, 0, 0], [0, 0.002, 0, 0])),
        ({"pixdim": [1] * 8}, AFFINE),
        ({"pixdim": [1, -1, 2, 3.5, 1, 1, 1, 1]}, AFFINE),
        (
            {"xyzt_units": 1, **dict(zip(("srow_x", "srow_y", "srow_z"), AFFINE[:3] / 1000, strict=True))},
            AFFINE,
        ),
    ],
    ids=["shear", "stale voxel sizes", "negative voxel size", "meters"],
)
def test_sform_that_itk_rejects_or_misreads_is_used_unchanged(tmp_path, fields, affine):
    (tmp_path / "a.nii.gz").write_bytes(build_nifti(**fields))
    np.testing.assert_allclose(read_image(tmp_path / "a.nii.gz").grid.affine[:, [2, 1, 0, 3]], affine, atol=1e-4)
    assert not is_itk_readable(tmp_path / "a.nii.gz")


def build_mirrored_qform_nifti():
    image = nib.Nifti1Image(DATA, AFFINE)
    image.set_qform(np.diag([-1, 1, 1, 1]) @ AFFINE, 1)
    return gzip.compress(image.to_bytes())


VALID_FILE = gzip.compress(nib.Nifti1Image(DATA, AFFINE).to_bytes())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"subject,session\n", "not an image"),
        (VALID_FILE[:40], "truncated"),
        (VALID_FILE[:-200], "truncated"),
        (VALID_FILE[:-8] + bytes(8), "damaged"),
        (gzip.compress(gzip.decompress(VALID_FILE)[:-100]), "truncated"),
        (gzip.compress(nib.Nifti1Image(np.stack([DATA] * 2, -1), AFFINE).to_bytes()), "contains 2 volumes"),
        (gzip.compress(nib.Nifti1Image(DATA[..., :1], AFFINE).to_bytes()), "3D volume is needed"),
        (gzip.compress(nib.Nifti1Image(DATA.astype("c8"), AFFINE).to_bytes()), "complex"),
        (build_nifti(dim=[3, 30000, 30000, 30000, 1, 1, 1, 1]), "over the limit"),
        (build_nifti(srow_x=[0, 0, 0, 0]), "not valid"),
        (build_nifti(srow_x=[900, 0, 0, 0]), "over the limit"),
        (build_nifti(dim=[3, 280, 280, 280, 1, 1, 1, 1]), "truncated: it cannot hold"),
        (build_nifti(srow_x=[1, 0, 0, 1e9]), "from the origin"),
        (build_nifti(srow_x=[0.1, 0, 0, 0], srow_y=[0, 0.1, 0, 0], srow_z=[0, 0, 0.1, 0]), "check its units"),
        (build_nifti(sform_code=0, qform_code=1, pixdim=[1, -1, 2, 3.5, 1, 1, 1, 1]), "left and right"),
        (build_nifti(sform_code=0), "left and right"),
        (build_mirrored_qform_nifti(), "left and right"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_nifti_is_rejected_in_one_line(tmp_path, content, cause):
    (tmp_path / "bad.nii.gz").write_bytes(content)
    with pytest.raises(InputError, match=rf"^\S*bad.nii.gz: [^\n]*{cause}[^\n]*$"):
        read_image(tmp_path / "bad.nii.gz")
