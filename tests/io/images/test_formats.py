import gzip
import struct

import nibabel as nib
import numpy as np
import pytest
from phantom import build_centered_affine, build_rigid_affine

from regpipe import InputError
from regpipe.io.images.reader import is_itk_readable, read_image

DATA = np.random.default_rng(0).uniform(0, 900, (5, 7, 6)).astype("f4")
AFFINE = build_centered_affine(
    DATA.shape, build_rigid_affine((20, -10, 35))[:3, :3] @ np.diag([-1, 2, 3.5]), (30, -20, 90)
)


def assert_image_matches(path):
    volume = read_image(path)
    np.testing.assert_array_equal(volume.data.T, DATA)
    np.testing.assert_allclose(volume.grid.affine[:, [2, 1, 0, 3]], AFFINE, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "image_class"),
    [
        ("a.nii", nib.Nifti1Image),
        ("A.NII.GZ", nib.Nifti1Image),
        ("a.img", nib.Nifti1Pair),
        ("a.nii", nib.Nifti2Image),
        ("a.nii.gz", nib.Nifti2Image),
        ("a.mgz", nib.MGHImage),
        ("a.mgh", nib.MGHImage),
    ],
)
def test_nibabel_formats_are_read(tmp_path, name, image_class):
    image_class(DATA, AFFINE).to_filename(tmp_path / name)
    assert_image_matches(tmp_path / name)
    assert is_itk_readable(tmp_path / name) == (image_class in (nib.Nifti1Image, nib.Nifti1Pair))


def build_nrrd(signs=(1, 1, 1), body=DATA.tobytes("F"), **changes):  # noqa: B008
    vectors = ["({},{},{})".format(*column) for column in AFFINE[:3].T * signs]
    fields = {
        "type": "float",
        "dimension": 3,
        "space": "right-anterior-superior",
        "sizes": "5 7 6",
        "space_directions": " ".join(vectors[:3]),
        "space_origin": vectors[3],
        "endian": "little",
        "encoding": "raw",
    }
    lines = [f"{key.replace('_', ' ')}: {value}\n" for key, value in (fields | changes).items() if value]
    return f"NRRD0004\n{''.join(lines)}\n".encode() + body


@pytest.mark.parametrize(
    "content",
    [
        build_nrrd(),
        build_nrrd((-1, -1, 1), space="LPS", space_units='"mm" "mm" "mm"'),
        build_nrrd((-1, 1, 1), space="left-anterior-superior"),
        build_nrrd(body=gzip.compress(DATA.astype(">f4").tobytes("F")), encoding="gzip", endian="big"),
    ],
    ids=["RAS", "LPS", "LAS", "gzip"],
)
def test_nrrd_is_read_in_each_anatomical_space(tmp_path, content):
    (tmp_path / "a.nrrd").write_bytes(content)
    assert_image_matches(tmp_path / "a.nrrd")
    assert is_itk_readable(tmp_path / "a.nrrd")


def build_mgh(offset=0, patch=b""):
    raw = nib.MGHImage(DATA, AFFINE).to_bytes()
    return raw[:offset] + patch + raw[offset + len(patch) :]


def build_oversized_nifti2():
    image = nib.Nifti2Image(DATA, AFFINE)
    image.header["dim"][1:4] = 2**40
    return image.header.binaryblock + bytes(1000)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.nrrd", build_nrrd(sizes="30000 30000 30000"), "over the limit"),
        ("a.nrrd", build_nrrd(space="scanner-xyz"), "left and right"),
        (
            "a.nrrd",
            build_nrrd(space=None, space_directions=None, space_origin=None, spacings="1 2 3"),
            "left and right",
        ),
        ("a.nrrd", build_nrrd(space_units='"cm" "cm" "cm"'), "not mm"),
        ("a.nrrd", build_nrrd(sizes="2 5 7 6", dimension=4), "contains 2 volumes"),
        ("a.nrrd", build_nrrd()[:-100], "truncated"),
        ("a.nrrd", b"subject,session\n", "not an image"),
        ("a.mgz", gzip.compress(build_mgh(4, struct.pack(">3i", *[30000] * 3))), "over the limit"),
        ("a.mgz", gzip.compress(build_mgh(28, bytes(2))), "left and right"),
        ("a.mgz", gzip.compress(build_mgh(20, struct.pack(">i", 99))), "damaged"),
        ("a.mgz", gzip.compress(build_mgh())[:-200], "truncated"),
        ("a.mgh", build_mgh()[:60], "truncated"),
        ("a.mgh", b"short", "truncated"),
        ("a.nii", build_oversized_nifti2(), "over the limit"),
        ("a.png", b"a picture", "not an image in NIfTI"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_rejected_in_one_line(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=rf"^\S*{name}: [^\n]*{cause}[^\n]*$"):
        read_image(tmp_path / name)


def test_analyze_is_rejected_for_its_unknown_orientation(tmp_path):
    nib.AnalyzeImage(DATA, AFFINE).to_filename(tmp_path / "a.img")
    with pytest.raises(InputError, match="left and right"):
        read_image(tmp_path / "a.hdr")
