import csv
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import phantom
import pytest
from cli_helpers import add_random_texture, invoke_cli

REGPIPE = str(Path(sys.executable).with_name("regpipe"))


def run_register(*arguments):
    return subprocess.run([REGPIPE, "register", *map(str, arguments)], capture_output=True, text=True)


def read_manifest(tmp_path):
    return json.loads((tmp_path / "out" / "result.json").read_text())


@pytest.fixture
def arguments(tmp_path):
    return [*phantom.save_scans(phantom.simulate_series(2), tmp_path), "--out", str(tmp_path / "out")]


def test_a_prepared_series_is_registered_with_plain_log_lines(arguments, tmp_path):
    process = run_register(*arguments, "--no-report", "--device", "cpu")
    assert "Registering" in process.stdout
    assert "\x1b" not in process.stdout + process.stderr
    manifest = read_manifest(tmp_path)
    assert (manifest["format"], manifest["method"], manifest["space"]) == (1, "solver", "scans")
    assert [scan["image"] for scan in manifest["scans"]] == ["../t0_image.nii.gz", "../t1_image.nii.gz"]
    assert all((tmp_path / "out" / name).is_file() for scan in manifest["scans"] for name in scan.values())


def test_no_growth_is_reported_across_a_surgery(arguments, tmp_path):
    assert run_register(*arguments, "--across-surgery").returncode == 0
    manifest = read_manifest(tmp_path)
    assert manifest.keys() & {"growth", "metrics"} == {"metrics"}
    assert "infiltration" not in manifest["scans"][1]
    assert "a surgery lies between" in (tmp_path / "out" / "report.html").read_text()


def test_inconsistent_scans_are_rejected_unless_screening_is_off(arguments, tmp_path):
    add_random_texture(tmp_path / "t1_image.nii.gz")
    process = run_register(*arguments, "--screening", "--method", "affine")
    assert process.returncode == 2
    assert "t1_image.nii.gz: does not match" in process.stderr
    assert "--no-screening" in process.stderr
    assert not (tmp_path / "out").exists()

    invoke_cli("register", *arguments, "--no-screening", "--method", "affine")
    issues = read_manifest(tmp_path)["issues"]
    assert {issue["check"]: issue["severity"] for issue in issues} == {
        "consistency": "warning",
        "no_deformation": "warning",
    }
    assert "does not match" in (tmp_path / "out" / "report.html").read_text()


def test_space_icbm_normalizes_a_prepared_series(arguments, tmp_path):
    invoke_cli("register", *arguments, "--space", "icbm", "--method", "affine", "--no-report")
    manifest = read_manifest(tmp_path)
    assert manifest["space"] == "scans"  # the template does not fit the phantom
    assert nib.load(tmp_path / "out" / manifest["mean"]).header.get_zooms() == (1, 1, 1)


def test_a_terminal_gets_a_progress_bar(arguments):
    reader, terminal = pty.openpty()
    command = [REGPIPE, "register", *arguments, "--no-report"]
    with (
        subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}),
        os.fdopen(reader, "rb") as screen,
    ):
        os.close(terminal)
        output = b""
        with pytest.raises(OSError):  # noqa: PT011, PT012  (a pty raises EIO once its process exits)
            while True:
                output += screen.read1()
    assert "\N{BOX DRAWINGS HEAVY HORIZONTAL}" in output.decode()


def shift_header(path):
    image = nib.load(path)
    nib.save(
        nib.Nifti1Image(np.asarray(image.dataobj), phantom.build_rigid_affine(shift=(300, 0, 0)) @ image.affine), path
    )


def replace_with(data):
    return lambda path: nib.save(nib.Nifti1Image(data, phantom.OBLIQUE_AFFINE), path)


@pytest.mark.parametrize(
    ("name", "corrupt", "cause"),
    [
        ("t1_image", Path.unlink, "no such file"),
        ("t1_image", lambda path: path.write_bytes(path.read_bytes()[:9000]), "truncated"),
        ("t0_image", lambda path: path.write_bytes(b""), "empty"),
        ("t0_image", replace_with(np.zeros(phantom.SHAPE, "f4")), "empty"),
        ("t1_image", replace_with(np.ones((*phantom.SHAPE, 2), "f4")), "2 volumes"),
        ("t1_brain", replace_with(np.zeros(phantom.SHAPE, "u1")), "empty"),
        ("t1_brain", replace_with(np.pad(np.ones((2, 2, 2)), [(28, 28), (34, 34), (24, 24)])), "too small"),
        ("t0_tumor", replace_with(np.resize(np.arange(256, dtype="u1"), phantom.SHAPE)), "range of values"),
        ("t0_tumor", replace_with(np.full(phantom.SHAPE, 0.4)), "no value reaches 0.5"),
        ("t1_brain", shift_header, "misses its scan"),
        ("t0_tumor", shift_header, "misses its scan"),
    ],
)
def test_invalid_input_is_reported_in_one_line(arguments, tmp_path, name, corrupt, cause):
    corrupt(tmp_path / f"{name}.nii.gz")
    process = run_register(*arguments)
    (line,) = process.stderr.splitlines()
    assert line.startswith(f"{tmp_path / name}.nii.gz: ")
    assert cause in line
    assert process.returncode == 2
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("extra_options", "message"),
    [(["--method", "demons"], "'demons' is unknown"), (["--labels", "one.nii"], "2 scans need 2 label files")],
)
def test_invalid_options_are_named(arguments, extra_options, message):
    assert message in run_register(*arguments, *extra_options).stderr


@pytest.mark.parametrize("subject", ["patient01", "patient12"])
def test_raw_scans_without_a_tumor_barely_deform(shared_directory, tmp_path, subject):
    scans = sorted((shared_directory / "data" / "longitudinal" / subject).glob("*FLAIR.nii.gz"))
    assert run_register(*scans, "--out", tmp_path).returncode == 0
    metrics = {row["metric"]: float(row["value"]) for row in csv.DictReader((tmp_path / "metrics.csv").open())}
    assert metrics["jacobian_sd"] < 0.06
    assert metrics["folding_percent"] == 0
    assert metrics["dice"] > 0.97
    assert 1100 < metrics["brain_ml"] < 1600
    brain = nib.load(tmp_path / "scan1_warped_brain.nii.gz").get_fdata() > 0
    assert brain.shape == (176, 224, 176)
    assert np.corrcoef([nib.load(tmp_path / f"scan{n}_warped.nii.gz").get_fdata()[brain] for n in (1, 2)])[0, 1] > 0.85
    assert "not a medical device" in (tmp_path / "report.html").read_text()
