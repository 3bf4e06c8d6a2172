"""Reading a session's input files, and the round trip through the BIDS derivatives."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from bids_validator import list_bids_errors
from phantom import build_centered_affine, build_rigid_affine

from regpipe.data.alignment import LinearAlignment
from regpipe.errors import InputError
from regpipe.io.dataset_description import write_dataset_description
from regpipe.io.derivatives import SessionFiles, load_alignment, save_alignment
from regpipe.io.session import read_session

SHAPE = (12, 14, 10)
AFFINE = build_centered_affine(SHAPE, build_rigid_affine((20, -10, 35))[:3, :3] @ np.diag([-2, 3, 4]))
INTENSITIES = np.random.default_rng(0).uniform(100, 900, SHAPE).astype("f4")
BRAIN = np.pad(np.ones((8, 10, 6), "u1"), 2)
TUMOR = np.pad(np.ones((4, 6, 2), "u1"), 4)
ARRAYS = {
    "flair": INTENSITIES,
    "t2": 1000 - INTENSITIES,
    "brain_mask": BRAIN,
    "tumor_mask": TUMOR,
    "labels": BRAIN + TUMOR,
}
FILES = {column: nib.Nifti1Image(array, AFFINE) for column, array in ARRAYS.items()}


def test_unreadable_secondary_contrast_is_dropped_unless_required(tmp_path):
    files = FILES | {"t1": tmp_path / "absent.nii"}
    with pytest.raises(InputError, match=r"absent\.nii: no such file"):
        read_session(files, required_contrasts=["t1"])
    session = read_session(files, label="m06", required_contrasts=["t2"])
    assert list(session.images) == ["flair", "t2"]
    assert [(str(issue), issue.severity) for issue in session.issues] == [
        ("m06: t1 is not used: no such file", "warning")
    ]


def test_session_and_alignment_round_trip(tmp_path):
    session = read_session(FILES, label="month 6")
    session = replace(
        session,
        corrected_image=session.image.with_data(2 * session.image.data),
        template_affine=build_rigid_affine((1, 2, 3), (4, 5, 6)),
        tissue_names={1: "GM", 2: "WM"},
        landmarks={"tip": np.array([1.5, -2, 3])},
    )
    files = SessionFiles(tmp_path / "sub-01", "month 6")
    assert not files.exists()
    files.save(session)
    assert (tmp_path / "sub-01/ses-month6/anat/sub-01_ses-month6_label-tumor_mask.nii.gz").exists()
    loaded = files.load()
    for name in ("image", "corrected_image", "brain_mask", "tumor_mask", "tissue_labels"):
        np.testing.assert_array_equal(getattr(loaded, name).data, getattr(session, name).data)
        assert getattr(loaded, name).grid.matches(session.image.grid)
    np.testing.assert_array_equal(loaded.secondary_images["t2"].data.T, ARRAYS["t2"])
    np.testing.assert_equal([loaded.template_affine, loaded.landmarks], [session.template_affine, session.landmarks])
    assert (loaded.label, loaded.sources, loaded.tissue_names) == ("month 6", session.sources, session.tissue_names)

    sessions, affines = [session, replace(session, label="later")], [np.eye(4), build_rigid_affine(shift=(1, 0, 0))]
    save_alignment(tmp_path / "sub-01", LinearAlignment(session.image.grid, affines), sessions)
    np.testing.assert_array_equal(load_alignment(tmp_path / "sub-01", ["later", "month 6"]).affines, affines[::-1])
    image, brain, tumor = files.load_standardized()
    np.testing.assert_array_equal([brain.data.T, tumor.data.T], [BRAIN, TUMOR])
    normal = image.data[brain.data & ~tumor.data]
    assert (normal.mean(), normal.std()) == pytest.approx((0, 1), abs=0.01)
    assert not image.data[~brain.data].any()


def test_session_without_flair_or_template_fit_is_valid_bids(tmp_path):
    files = {"t1ce": FILES["flair"], "t1": FILES["t2"], "brain_mask": FILES["brain_mask"], "labels": FILES["labels"]}
    files["tumor_mask"] = nib.Nifti1Image(2 * TUMOR, AFFINE)
    session = read_session(files, label="1", label_scheme="hd-glio", primary_column="t1ce")
    session = replace(session, corrected_image=session.image, template_affine=np.eye(4)).add_issue("template", "")
    SessionFiles(tmp_path / "sub-01", "1").save(session)
    save_alignment(tmp_path / "sub-01", LinearAlignment(session.image.grid, [np.eye(4)]), [session])
    write_dataset_description(tmp_path, ["01"], {})
    assert list_bids_errors(tmp_path) == []
    assert "2\tenhancing\n" in next(tmp_path.rglob("*_desc-tumor_dseg.tsv")).read_text()
    assert list(tmp_path.rglob("*_ce-gd_space-individual_desc-preproc_T1w.nii.gz"))
    assert list(SessionFiles(tmp_path / "sub-01", "1").load().images) == ["t1ce", "t1"]
