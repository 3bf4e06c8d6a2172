import pytest
from cli_helpers import invoke_cli

from regpipe.errors import InputError


@pytest.mark.parametrize("name", ["scans.csv", ".hidden", "001/v1/flair.nii.gz"])
def test_a_directory_that_is_not_empty_is_rejected(tmp_path, name):
    (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("original")
    with pytest.raises(InputError, match="is not empty"):
        invoke_cli("simulate", "--out", tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["original"]


def test_an_interrupted_simulation_leaves_nothing_that_blocks_a_rerun(tmp_path, monkeypatch):
    def write_cohort(directory, *_):
        (directory / "001").mkdir()
        (directory / "scans.csv").touch()

    (tmp_path / ".regpipe-transaction/new/001").mkdir(parents=True)
    monkeypatch.setattr("regpipe.simulation.cohort.write_cohort", write_cohort)
    invoke_cli("simulate", "--out", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"001", "scans.csv"}
