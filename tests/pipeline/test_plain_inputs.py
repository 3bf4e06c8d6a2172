"""Phantoms with little or no texture, and options that are only partly given."""

import csv
import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import phantom
import pytest
from typer.testing import CliRunner

import regpipe
from regpipe.cli.main import app
from regpipe.comparison.compare import write_comparison
from regpipe.core.affine import build_affine
from regpipe.core.grid import Grid
from regpipe.growth.measure import measure_growth
from regpipe.io.dates import parse_dates

SHAPE = (32, 40, 24)
AFFINE = phantom.build_centered_affine(SHAPE, np.diag([2.0, 2, 3]))
LESION_CENTER = (10, 8, 4)
IDENTITY, MOVED = np.eye(4), phantom.build_rigid_affine((0, 0, 10), (2, -3, 1))


def make_plain_scan(radius, pose=IDENTITY, noise=0.0, texture=0.0, center=LESION_CENTER):
    """An ellipsoid with a bright ball, whose blurred rim reaches past its mask."""
    points = nib.affines.apply_affine(np.linalg.inv(pose) @ AFFINE, np.moveaxis(np.indices(SHAPE), 0, -1))
    brain = np.linalg.norm(points / (24, 32, 27), axis=-1) < 1
    lesion = np.clip((radius - np.linalg.norm(points - center, axis=-1)) / 2 + 0.5, 0, 1) * brain * (radius > 0)
    waves = np.cos(points @ np.random.default_rng(3).normal(0, 0.3, (3, 16)) + np.arange(16)).sum(-1)
    image = 100 + 150 * lesion + texture * waves + np.random.default_rng(radius).normal(0, noise, SHAPE)
    images = (nib.Nifti1Image(data.astype("f4"), AFFINE) for data in (image * brain, brain, lesion > 0.5))
    return phantom.PhantomScan(*images, labels=None, landmarks=None)


def register(*scans, **options):
    return regpipe.register(**phantom.build_inputs(scans) | {"method": "affine"} | options)


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("pose", "noise", "options"),
    [(IDENTITY, 0, {}), (MOVED, 3, {}), (MOVED, 0, {"tumor_masks": None})],
    ids=["masked", "noisy", "unmasked"],
)
def test_without_anatomy_the_brain_masks_are_aligned_with_a_warning(pose, noise, options):
    result = register(make_plain_scan(4, noise=noise), make_plain_scan(10, pose, noise), **options)
    first, second = result.scans
    np.testing.assert_allclose(
        second.to_mean(first.from_mean(LESION_CENTER)), nib.affines.apply_affine(pose, LESION_CENTER), atol=0.7
    )
    assert [issue.check for issue in result.issues] == ["anatomy"]


def test_an_issue_without_a_session_reaches_the_manifest_and_the_page(tmp_path):
    manifest_path = register(make_plain_scan(4), make_plain_scan(10), method="affine").save(tmp_path)
    issue = json.loads(manifest_path.read_text())["issues"][0]
    assert (issue["check"], issue["session"]) == ("anatomy", None)
    assert issue["message"] in (tmp_path / "report.html").read_text()


def test_noise_does_not_pass_for_a_scan_that_has_anatomy():
    with pytest.raises(regpipe.InputError, match="does not match"):
        register(phantom.simulate_scan(), phantom.simulate_scan(noise=3000, seed=1))


def test_scans_whose_normal_tissue_does_not_meet_are_told_so():
    with pytest.raises(regpipe.InputError, match="too few voxels of normal tissue"):
        register(*(make_plain_scan(38, texture=5, center=(x, 0, 0)) for x in (24, -24)), screening=False)


def test_a_brain_of_one_value_gets_its_report(tmp_path):
    register(make_plain_scan(0), make_plain_scan(0)).save(tmp_path)
    assert "dice,brain,,1\n" in (tmp_path / "metrics.csv").read_text()
    assert "no anatomy" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("start", [-26, -56, 4], ids=["middle", "last", "first"])
def test_a_lesion_that_one_slice_crosses_is_on_the_maps(start):
    result = register(make_plain_scan(4, texture=5), make_plain_scan(8, texture=5))
    (growth,) = measure_growth(replace(result, method="solver"))  # the true deformation is the identity
    slices = Grid((3, 80, 80), build_affine((1, 1, 30), (-40, -40, start))[:, [2, 1, 0, 3]])
    assert growth.model.compute_maps(slices).infiltration.data.sum() == pytest.approx(np.pi * (8**2 - 4**2), rel=0.2)


def test_a_session_may_lack_its_date(tmp_path):
    arguments = phantom.save_scans([make_plain_scan(radius, texture=5) for radius in (4, 6, 8)], tmp_path)
    invoke_cli(
        "register", *arguments, "--dates", "1st Sept 2020", "-", "2021-09-01", "--method", "affine", "--out", tmp_path
    )
    assert [row["days"] for row in csv.DictReader((tmp_path / "growth.csv").open())] == ["", "365"]


def test_ordinals_leave_the_names_of_months_whole():
    days = parse_dates(["August 2nd, 2021", "23RD SEPTEMBER 2021", "4-Sept-21"])
    assert list(map(str, days)) == ["2021-08-02", "2021-09-23", "2021-09-04"]


@pytest.mark.parametrize(("method", "cause"), [("solver", "only one session"), ("affine", "does not run the solver")])
def test_a_contrast_that_serves_nothing_is_not_dropped_silently(method, cause):
    scan = make_plain_scan(4, texture=5)
    issue, _ = register(scan, scan, t2=[scan.image, None], method=method, screening=False).issues
    assert issue.message.startswith("t2 is not matched")
    assert cause in issue.message


def test_python_takes_contrasts_as_the_command_line_spells_them():
    scan = make_plain_scan(4, texture=5)
    result = register(scan, scan, t2=[scan.image] * 2, contrasts="flair, T2", method="solver", screening=False)
    assert result.provenance["contrasts"] == ["flair", "t2"]


def test_a_scan_given_as_labels_is_rejected():
    scan = make_plain_scan(4, texture=5)
    with pytest.raises(regpipe.InputError, match="labels of scan 1: is not a label map"):
        register(scan, scan, labels=[scan.image, None])


@pytest.mark.parametrize(("out", "cause"), [("a.nii.gz", "must end in .csv"), ("a.csv", "would be overwritten")])
def test_groups_replace_no_file_that_the_samplesheet_names(tmp_path, out, cause):
    text = "Landmark,X,Y,Z\n1,0,0,0\n"
    for name in ("a.nii.gz", "a.csv"):
        (tmp_path / name).write_text(text)
    (tmp_path / "scans.csv").write_text("subject,session,date,flair,landmarks\np,a,0,a.nii.gz,a.csv\n")
    with pytest.raises(regpipe.InputError, match=cause):
        invoke_cli("groups", "--input", tmp_path / "scans.csv", "--out", tmp_path / out)
    assert (tmp_path / out).read_text() == text


def test_a_comparison_takes_its_paths_as_text(tmp_path):
    (tmp_path / "metrics.csv").write_text("subject,group,method,metric,label,scan,value\np,g,solver,ssim,,,0.5\n")
    assert write_comparison([str(tmp_path)], str(tmp_path / "out")).summary[1][-1] == "0.500"
