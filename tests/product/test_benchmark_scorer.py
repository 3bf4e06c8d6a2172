"""benchmarks/score_case.py, on affine maps whose errors are known in closed form."""

import json
import subprocess
import sys

import nibabel as nib
import numpy as np
import phantom
import pytest
from requirements import ROOT

SHAPE = (20, 24, 16)
AFFINE = phantom.build_centered_affine(SHAPE, phantom.build_rigid_affine((10, -15, 20))[:3, :3] @ np.diag([3, -3, 4]))
RAS_TO_LPS = np.array([-1, -1, 1])
VOXEL_CENTERS = nib.affines.apply_affine(AFFINE, np.moveaxis(np.indices(SHAPE), 0, -1)) * RAS_TO_LPS
LANDMARKS = np.random.default_rng(0).uniform(-10, 10, (20, 3))
SCALES = (np.array([1.2, 0.9, 1.0]), np.array([0.8, 1.1, 1.3]))


@pytest.fixture
def case_directory(tmp_path):
    """Each session's landmarks are `LANDMARKS` times its `SCALES`, in LPS mm."""
    rows = ["visit,region,x,y,z"]
    for index, scale in enumerate(SCALES):
        rows += [f"{index},near,{x},{y},{z}" for x, y, z in LANDMARKS * scale]
        brain_mask = np.linalg.norm(VOXEL_CENTERS, axis=-1) < 15
        nib.save(nib.Nifti1Image(brain_mask.astype(np.uint8), AFFINE), tmp_path / f"t{index}_brain.nii.gz")
    (tmp_path / "landmarks.csv").write_text("\n".join(rows))
    return tmp_path


def score_scalings(case_directory, scales):
    field_paths = [case_directory / f"field{index}.nii" for index in range(len(scales))]
    for path, scale in zip(field_paths, scales, strict=True):
        field = nib.Nifti1Image((VOXEL_CENTERS * (scale - 1))[..., None, :], AFFINE)
        field.header.set_intent("vector")
        nib.save(field, path)
    command = [sys.executable, ROOT / "benchmarks/score_case.py", case_directory, *field_paths]
    return json.loads(subprocess.check_output(command))


def test_true_fields_have_no_error(case_directory):
    assert score_scalings(case_directory, SCALES) == {"near_mm": 0, "folded_voxels": 0}


def test_unregistered_error_is_the_distance_between_landmarks(case_directory):
    expected = np.linalg.norm(LANDMARKS * (SCALES[0] - SCALES[1]), axis=1).mean()
    assert score_scalings(case_directory, [])["near_mm"] == pytest.approx(expected, abs=1e-3)


def test_point_reflection_folds_every_brain_voxel(case_directory):
    expected = np.count_nonzero(nib.load(case_directory / "t1_brain.nii.gz").dataobj)  # the mask is symmetric
    assert score_scalings(case_directory, [SCALES[0], -np.ones(3)])["folded_voxels"] == expected
