"""Label schemes, from their text to a session's masks."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import phantom
import pytest
from hypothesis import given
from hypothesis import strategies as st

from regpipe import InputError
from regpipe.data.label_schemes import COMPARTMENTS, parse_label_scheme
from regpipe.io.derivatives import SessionFiles
from regpipe.io.samplesheet import read_cohort
from regpipe.io.session import read_session
from regpipe.preprocessing.segmentation.masks import add_compartments

SHAPE = (30, 26, 22)
AFFINE = phantom.build_centered_affine(SHAPE, phantom.build_rigid_affine((9, -6, 12))[:3, :3] @ np.diag([2, 2.5, 3]))
VOXEL_ML = 0.015


def read_labels(directory, values, scheme=None, dtype=np.uint8):
    """A session whose segmentation has nested cubes with sides of 12, 10, 8 and 6 voxels, labeled with `values`."""
    labels = np.zeros(SHAPE, dtype)
    for depth, value in enumerate(values):
        labels[(slice(4 + depth, 16 - depth),) * 3] = value
    nib.save(nib.Nifti1Image(labels, AFFINE), directory / "seg.nii.gz")
    image = nib.Nifti1Image(np.random.default_rng(0).uniform(1, 2, SHAPE), AFFINE)
    brain = nib.Nifti1Image(np.ones(SHAPE, np.uint8), AFFINE)
    files = {"flair": image, "brain_mask": brain, "tumor_mask": directory / "seg.nii.gz"}
    return read_session(files, label_scheme=scheme)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(
    ("values", "scheme", "cavity_voxels"),
    [
        ((2, 3, 1, 4), "brats2024", 6**3),
        ((2, 3, 1, 4), None, 6**3),
        ((2, 4, 1), "BraTS-2021", 0),
        ((2, 1, 4), "brats2024", 8**3),
        ((3, 1, 2), "deepbratumia", 8**3),
        ((7, 200), "200 = Cavity; 7=edema", 10**3),
        ((1, 2), None, 0),
        ((1, 5, 9), None, 0),
    ],
)
def test_enclosed_cavity_is_masked_but_is_not_tumor(tmp_path, values, scheme, cavity_voxels, dtype):
    session = read_labels(tmp_path, values, scheme, dtype)
    assert session.measured_tumor_mask.nonzero_ml == pytest.approx((12**3 - cavity_voxels) * VOXEL_ML)
    assert session.normalized.tumor_mask.nonzero_ml == pytest.approx(12**3 * VOXEL_ML)
    assert np.count_nonzero(~session.normal_mask.data) == 12**3
    assert [issue.check for issue in session.issues] == (["label_scheme"] if cavity_voxels and not scheme else [])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ((2, 1, 4), "labels 1, 2, 4 fit the schemes brats2021, brats2024"),
        ((2, 3, 1), "labels 1, 2, 3 fit the schemes brats2023, brats2024, deepbratumia"),
        ((4,), "labels 4 fit"),
    ],
)
def test_ambiguous_labels_give_an_issue(tmp_path, values, message):
    (issue,) = read_labels(tmp_path, values).issues
    assert issue.check == "ambiguous_labels"
    assert message in issue.message


@pytest.mark.parametrize(
    ("values", "scheme", "message"),
    [
        ((2, 3, 5), "brats2021", "values 3, 5, which label scheme brats2021"),
        ((1, 1.5), "hd-glio", "1.5|interpolat"),
    ],
)
def test_undefined_labels_are_rejected(tmp_path, values, scheme, message):
    with pytest.raises(InputError, match=f"seg.nii.gz: .*({message})"):
        read_labels(tmp_path, values, scheme, np.float32)


@pytest.mark.parametrize(
    "text", ["brats", "1=edma", "0=edema", "x=edema", "1=edema,1=cavity", "1=background", "1=", ""]
)
def test_invalid_scheme_is_rejected(text):
    with pytest.raises(InputError, match=f"label scheme {text!r}"):
        parse_label_scheme(text)


@given(st.dictionaries(st.integers(1, 999), st.sampled_from(COMPARTMENTS[:-1]), min_size=1))
def test_scheme_name_round_trips(compartments):
    scheme = parse_label_scheme(" , ".join(f"{value}={name.upper()}" for value, name in compartments.items()))
    assert scheme.compartments == compartments
    assert parse_label_scheme(scheme.name) == scheme


def test_hole_inside_a_cavity_is_not_tumor(tmp_path):
    assert read_labels(tmp_path, (4, 0), "brats2024").measured_tumor_mask.nonzero_ml == 0


def test_segmenter_labels_divide_its_filled_mask(tmp_path):
    labeled, filled = read_labels(tmp_path, (1, 2, 0), "hd-glio"), read_labels(tmp_path, (1,))
    session = add_compartments(filled, labeled.tumor_labels, labeled.label_scheme)
    np.testing.assert_array_equal(session.tumor_mask.data, filled.tumor_mask.data)
    counts = np.bincount(session.tumor_labels.data.ravel())
    actual = {name: counts[value] for value, name in session.label_scheme.compartments.items()}
    assert actual == {"edema": 12**3 - 10**3, "enhancing": 10**3 - 8**3, "tumor": 8**3}


def test_derivatives_keep_labels_and_scheme(tmp_path):
    session, files = read_labels(tmp_path, (2, 1, 4), "brats2024"), SessionFiles(tmp_path / "sub-1", "a")
    files.save(replace(session, corrected_image=session.image, template_affine=np.eye(4)))
    loaded = files.load()
    assert loaded.label_scheme == session.label_scheme
    for name in ("tumor_labels", "tumor_mask", "cavity_mask"):
        np.testing.assert_array_equal(getattr(loaded, name).data, getattr(session, name).data)


def test_samplesheet_has_a_scheme_per_row(tmp_path):
    path = tmp_path / "scans.csv"
    header = "subject,session,date,flair,Label scheme\n"
    path.write_text(header + 'p,a,0,a.nii,HD-GLIO\np,b,1,b.nii,"2=enhancing,1=edema"\np,c,2,c.nii,NA\n')
    (subject,), _ = read_cohort(path)
    assert [record.label_scheme for record in subject.records] == ["hd-glio", "1=edema,2=enhancing", None]
    path.write_text(header + "p,a,0,a.nii,brats\n")
    with pytest.raises(InputError, match=r"scans.csv.*2.*'brats' is unknown"):
        read_cohort(path)
