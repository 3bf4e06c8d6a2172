import csv
import subprocess
import sys
from pathlib import Path
from shutil import rmtree

import phantom
import pytest
from cli_helpers import add_random_texture, invoke_cli

import regpipe
from regpipe.data.methods import METHODS
from regpipe.data.options import TEST_FRACTION
from regpipe.errors import InputError
from regpipe.io.checkpoint import read_checkpoint
from regpipe.training.split import split_subjects

TEST_SUBJECT = next(name for name, split in split_subjects("abc", TEST_FRACTION, 0).items() if split == "test")


@pytest.fixture
def arguments(tmp_path):
    """For three subjects with the same scans, except that the test subject's first scan is unreadable."""
    phantom.save_scans(phantom.simulate_series(2), tmp_path)
    (tmp_path / "unreadable.nii.gz").touch()
    rows = [f"{s},{t},{100 * t},t{t}_image.nii.gz,t{t}_brain.nii.gz,t{t}_tumor.nii.gz" for s in "abc" for t in (0, 1)]
    rows = [row.replace("t0_image", "unreadable") if row.startswith(TEST_SUBJECT) else row for row in rows]
    (tmp_path / "scans.csv").write_text("\n".join(["subject,session,date,flair,brain_mask,tumor_mask", *rows]))
    paths = ["--input", tmp_path / "scans.csv", "--out", tmp_path / "run"]
    return ["train", "--method", "groupnet", "--group-size", "2", "--threads", "1", *paths]


def test_groupnet_is_fine_tuned_without_reading_the_test_subject(arguments, tmp_path):
    command = [Path(sys.executable).with_name("regpipe"), *arguments, "--epochs", "2", "--learning-rate", "1e-4"]
    subprocess.run(command, check=True)

    splits = {row["subject"]: row["side"] for row in csv.DictReader((tmp_path / "run/split.csv").read_text().split())}
    assert splits[TEST_SUBJECT] == "test"
    weights_path = tmp_path / "run/weights.safetensors"
    shipped, tuned = map(read_checkpoint, (METHODS["groupnet"].shipped_weights_path, weights_path))
    assert max(abs(tuned.arrays[name] - array).max() for name, array in shipped.arrays.items()) < 1e-3
    assert read_checkpoint(tmp_path / "run/resume.safetensors").metadata["run"]["weights"] == shipped.checksum

    assert len(tuned.training_fingerprints) == 2
    result = regpipe.register(
        **phantom.build_inputs(phantom.simulate_series(2)), method="groupnet", weights=weights_path
    )
    assert "training_subject" in [issue.check for issue in result.issues]

    rmtree(tmp_path / "run.cache")
    assert "Resuming" in subprocess.check_output(command, text=True)
    assert read_checkpoint(weights_path).checksum == tuned.checksum


def test_inconsistent_sessions_are_excluded_unless_screening_is_off(arguments, tmp_path, caplog):
    add_random_texture(tmp_path / "t1_image.nii.gz")
    with pytest.raises(InputError):
        invoke_cli(*arguments, "--epochs", 1)
    assert any(message.startswith("Excluded") and "does not match" in message for message in caplog.messages)
    invoke_cli(*arguments, "--epochs", 1, "--no-screening")
    assert (tmp_path / "run/weights.safetensors").exists()


@pytest.mark.parametrize(("option", "missing_name"), [("--models", "hd-bet"), ("--tumor-model", "dataset.json")])
def test_a_segmentation_model_is_validated_before_preprocessing(arguments, tmp_path, option, missing_name):
    (tmp_path / "models").mkdir()
    with pytest.raises(InputError, match=missing_name):
        invoke_cli(*arguments, option, tmp_path / "models")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("option", ["--models=m", "--tumor-model=m", "--no-screening"])
def test_preprocessing_options_are_rejected_with_simulated_subjects(tmp_path, option):
    with pytest.raises(InputError, match=r"--(models|tumor-model|screening): has no effect with --simulated"):
        invoke_cli("train", "--simulated", "--out", tmp_path, option)
