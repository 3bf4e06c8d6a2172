"""Accuracy on the benchmark case `moderate`, by the independent scorer. Bounds are within 10% of measured values."""

import json
import subprocess
import sys

import pytest
from requirements import ROOT

import regpipe


def run_benchmark_script(name, *arguments):
    return subprocess.check_output([sys.executable, ROOT / "benchmarks" / name, *arguments])


@pytest.fixture(scope="module")
def case_directory(shared_directory, tmp_path_factory):
    cases_directory = tmp_path_factory.mktemp("cases")
    run_benchmark_script("make_cases.py", shared_directory / "data/glioma", cases_directory, "--cases", "moderate")
    return cases_directory / "moderate"


def test_case_has_the_published_unregistered_error(case_directory):
    scores = json.loads(run_benchmark_script("score_case.py", case_directory))
    assert (scores["near_mm"], scores["far_mm"]) == pytest.approx((2.76, 1.55), abs=0.01)


@pytest.mark.parametrize(
    ("options", "max_near_mm", "max_far_mm"),
    [
        pytest.param({}, 0.27, 0.23, id="solver"),
        pytest.param({"tumor_masks": None}, 0.38, 0.23, id="solver without tumor masks"),
        pytest.param({"method": "groupnet", "refine": False}, 0.51, 0.37, id="shipped network without refinement"),
    ],
)
def test_landmark_error_is_bounded_and_no_voxel_folds(case_directory, tmp_path, options, max_near_mm, max_far_mm):
    scans, brains, tumors = (sorted(case_directory.glob(f"t?_{kind}.nii.gz")) for kind in ("flair", "brain", "tumor"))
    result = regpipe.register(scans, **{"brain_masks": brains, "tumor_masks": tumors} | options)
    scores = json.loads(run_benchmark_script("score_case.py", case_directory, result.save(tmp_path, report=False)))
    assert scores["near_mm"] < max_near_mm
    assert scores["far_mm"] < max_far_mm
    assert scores["folded_voxels"] == 0
