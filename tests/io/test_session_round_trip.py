"""Reading a session from its input files, and from stored derivatives."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import phantom
import pytest
from preprocessing.phantom_sessions import edit_image, read_phantom

from regpipe.core.affine import build_affine
from regpipe.data.options import Options
from regpipe.io import derivatives
from regpipe.io.session import read_session
from regpipe.preprocessing.alignment import align_sessions


def test_session_records_its_paths_and_supplied_masks(tmp_path):
    scan = phantom.simulate_scan()
    nib.save(scan.image, tmp_path / "t1.nii")
    session = read_session({"flair": scan.image, "tumor_mask": scan.tumor, "t1": tmp_path / "t1.nii", "t2": scan.image})
    assert (session.paths, session.sources) == ({"t1": tmp_path / "t1.nii"}, {"tumor": "supplied"})
    np.testing.assert_array_equal(session.secondary_images["t1"].data, session.image.data)


def test_masks_may_lie_on_any_grid():
    shape = (70, 60, 100)
    regridded = phantom.simulate_scan(
        affine=phantom.build_centered_affine(shape, [[0, 0, 1], [1.7, 0, 0], [0, -1.5, 0]]), shape=shape
    )
    expected, actual = (
        read_phantom(phantom.simulate_scan()),
        read_phantom(replace(regridded, image=phantom.simulate_scan().image)),
    )
    assert np.mean(expected.brain_mask.data == actual.brain_mask.data) > 0.99
    assert np.mean(expected.tissue_labels.data == actual.tissue_labels.data) > 0.97
    assert actual.tumor_mask.nonzero_ml == pytest.approx(4 / 3 * np.pi * 0.7**3, rel=0.1)


def test_core_of_a_hollow_tumor_is_not_normal_tissue():
    solid, core = phantom.simulate_scan(tumor_mm=12), phantom.simulate_scan(tumor_mm=7).tumor.get_fdata()
    hollow = replace(solid, tumor=edit_image(solid.tumor, lambda data: np.subtract(data, core, out=data)))
    np.testing.assert_array_equal(*(read_phantom(scan).normalized.normal_mask for scan in (hollow, solid)))


def test_stored_session_and_alignment_load_unchanged(tmp_path):
    session = read_phantom(phantom.simulate_scan(), template_affine=build_affine(0.7), label="b")
    session = replace(session, corrected_image=session.image, landmarks={"007": np.array([1.0, 2, 3])})
    files = derivatives.SessionFiles(tmp_path, "a")
    files.save(session)
    loaded = files.load()
    for name in ("image", "brain_mask", "tumor_mask", "tissue_labels"):
        np.testing.assert_array_equal(getattr(loaded, name).data, getattr(session, name).data, strict=True)
    np.testing.assert_equal((loaded.template_affine, loaded.landmarks), (session.template_affine, session.landmarks))
    assert loaded.sources == session.sources

    sessions, alignment = align_sessions([loaded, session], Options(screening=False))
    derivatives.save_alignment(tmp_path, alignment, sessions)
    loaded_alignment = derivatives.load_alignment(tmp_path, ["a", "b"])
    np.testing.assert_array_equal(loaded_alignment.affines, alignment.affines)
    assert loaded_alignment.grid.matches(alignment.grid)
