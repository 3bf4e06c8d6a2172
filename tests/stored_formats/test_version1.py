"""Files that regpipe 0.1.0 stored still open and give the same values. See generate_references.py for their origin."""

import csv
import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import stored_values
from numpy.testing import assert_allclose
from stored_values import NETWORKS, RESULT_PATTERNS, SESSIONS

import regpipe

ROOT = Path(__file__).with_name("version1")
EXPECTED = json.loads((ROOT / "expected.json").read_text())
RAS_TO_LPS = np.array([-1, -1, 1])


def assert_matches(actual, expected, *, atol, rtol=0.0, key="value"):
    """Compare nested dictionaries: numbers within the tolerances, and strings exactly."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), key
        for name, value in expected.items():
            assert_matches(actual[name], value, atol=atol, rtol=rtol, key=f"{key}/{name}")
    elif isinstance(expected, str):
        assert actual == expected, key
    else:
        assert_allclose(actual, expected, atol=atol, rtol=rtol, err_msg=key)


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def parse_cell(text):
    try:
        return float(text)
    except ValueError:
        return text


def list_key_paths(value, prefix=""):
    """The path of every key and index in a JSON value."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {path for key, item in items for path in (f"{prefix}/{key}", *list_key_paths(item, f"{prefix}/{key}"))}


@pytest.mark.parametrize("name", RESULT_PATTERNS)
def test_result_transforms_points(name):
    assert_matches(stored_values.transform_points(ROOT, name), EXPECTED["points"][name], atol=1e-3)


@pytest.mark.parametrize("name", RESULT_PATTERNS)
def test_result_resamples_images(name):
    assert_matches(stored_values.resample_images(ROOT, name), EXPECTED["images"][name], atol=1e-3)


def test_apply_command_transforms_landmarks(tmp_path):
    points = stored_values.select_points(ROOT / "result/scan1_warped_brain.nii.gz", 4).T * RAS_TO_LPS
    rows = [f"{index},{x},{y},{z}" for index, (x, y, z) in enumerate(points)]
    (tmp_path / "in.csv").write_text("\n".join(["Landmark,X,Y,Z", *rows]))
    stored_values.run_regpipe("apply", ROOT / "result", "in.csv", "--from=1", "--to=3", "--out=out.csv", cwd=tmp_path)
    actual = np.array([[float(row[axis]) for axis in "XYZ"] for row in read_rows(tmp_path / "out.csv")]) * RAS_TO_LPS
    assert_allclose(actual.T, EXPECTED["points"]["register"]["1 to 3"], atol=2e-3)


@pytest.mark.parametrize("number", [1, 2, 3])
def test_apply_reproduces_stored_warped_image(number):
    scan_path = ROOT / f"scans/v{number}_flair.nii.gz"
    actual = regpipe.apply(ROOT / "result", scan_path, source=scan_path.name, target="mean", labels=False).get_fdata()
    expected = nib.load(ROOT / f"result/scan{number}_warped.nii.gz").get_fdata()
    interior = nib.load(ROOT / f"result/scan{number}_warped_tumor.nii.gz").get_fdata() > 0
    assert_allclose(actual[interior], expected[interior], atol=1e-3 * expected.max())


def test_new_result_replaces_stored_result_and_keeps_its_keys_and_columns(tmp_path):
    for name in ("scans", "result"):
        shutil.copytree(ROOT / name, tmp_path / name)
    scans, brains, tumors = (sorted(tmp_path.glob(f"scans/*_{kind}*")) for kind in ("flair", "brain", "tumor"))
    result = regpipe.register(scans, brain_masks=brains, tumor_masks=tumors, dates=[0, 120, 260], device="cpu")
    result.save(tmp_path / "result")

    stored, new = (json.loads((root / "result/result.json").read_text()) for root in (ROOT, tmp_path))
    assert list_key_paths(stored) <= list_key_paths(new)
    assert all(old.items() <= entry.items() for old, entry in zip(stored["scans"], new["scans"], strict=True))
    for table in ("result/metrics.csv", "result/growth.csv"):
        assert read_rows(ROOT / table)[0].keys() <= read_rows(tmp_path / table)[0].keys()


@pytest.mark.parametrize("session", SESSIONS)
def test_session_loads(session):
    assert_matches(stored_values.summarize_session(ROOT, session), EXPECTED["visits"][session], atol=1e-4, rtol=1e-5)


def test_alignment_loads():
    assert_matches(stored_values.read_alignment(ROOT), EXPECTED["alignment"], atol=1e-6)


def test_pipeline_metrics_give_same_comparison(tmp_path):
    actual, expected = stored_values.compare_methods(ROOT, tmp_path), EXPECTED["comparison"]
    assert actual["figures"] == expected["figures"]
    # The first column holds the metrics' display names, which are not part of the format.
    assert [row[1:] for row in actual["summary"]] == [row[1:] for row in expected["summary"]]
    for table in ("summary.csv", "per_group.csv", "per_patient.csv"):
        stored_rows, new_rows = read_rows(ROOT / "pipeline/comparison" / table), read_rows(tmp_path / table)
        for stored, new in zip(stored_rows, new_rows, strict=True):
            actual_cells, stored_cells = ({key: parse_cell(row[key]) for key in stored} for row in (new, stored))
            assert_matches(actual_cells, stored_cells, atol=0, rtol=1e-5, key=table)


@pytest.fixture(scope="module")
def affine_points():
    return stored_values.register_pair(ROOT, method="affine")


@pytest.mark.parametrize("method", NETWORKS)
def test_checkpoint_predicts_same_displacements(method, affine_points, tmp_path):
    expected = np.array(EXPECTED["networks"][method])
    actual = stored_values.compute_displacements(ROOT, method, affine_points, tmp_path)
    # Relative to the variation between points, which a network's biases alone do not produce.
    assert_allclose(actual, expected, atol=0.05 * expected.std(axis=-1).mean())


def test_training_resumes_to_same_weights(tmp_path):
    """The stored scheduler state gives steps at 0.5 and 0.25 of the learning rate, which is the tolerance's unit."""
    assert_matches(stored_values.resume_training(ROOT, tmp_path), EXPECTED["resume"], atol=0.02)
