"""The key of cached work, and the cache of `regpipe train`."""

import shutil

import phantom
import pytest

from regpipe import InputError
from regpipe.core.version import compute_source_digest
from regpipe.data.options import CohortOptions
from regpipe.pipeline import training
from regpipe.pipeline.jobs import SurveyJob
from regpipe.pipeline.tasks.plan import list_input_files
from regpipe.training.config import TrainingConfig


def test_source_digest_depends_only_on_names_and_contents(tmp_path):
    (tmp_path / "checkout/core").mkdir(parents=True)
    (tmp_path / "checkout/core/a.py").write_text("x = 1")
    installed, edited, renamed = (shutil.copytree(tmp_path / "checkout", tmp_path / name) for name in "abc")
    (installed / "core/a.pyc").touch()
    (edited / "core/a.py").write_text("x = 2")
    (renamed / "core/a.py").rename(renamed / "a.py")
    assert compute_source_digest(installed) == compute_source_digest(tmp_path / "checkout")
    assert len(set(map(compute_source_digest, (installed, edited, renamed)))) == 3


def test_cache_key_changes_with_the_source(monkeypatch):
    cache_key = training.compute_cache_key("job")
    monkeypatch.setattr(training, "compute_source_digest", lambda: "edited")
    assert training.compute_cache_key("job") != cache_key


def test_package_that_differs_from_the_pipeline_is_rejected(run_task):
    with pytest.raises(InputError, match="its source differs"):
        run_task(list_input_files, SurveyJob(options={}, source_digest="edited"))


def test_run_directory_gets_no_images_and_keeps_a_users_split_table(tmp_path, monkeypatch):
    monkeypatch.delenv("REGPIPE_CACHE_DIR", raising=False)
    phantom.save_scans(phantom.simulate_series(2), tmp_path)
    rows = [f"{subject},{n},{100 * n},t{n}_image.nii.gz,t{n}_brain.nii.gz" for subject in "ab" for n in (0, 1)]
    (tmp_path / "scans.csv").write_text("\n".join(["subject,session,date,flair,brain_mask", *rows]))
    values = {"input": tmp_path / "scans.csv", "methods": ["unet"], "group_size": "2", "test_share": 0.0}
    arguments = (CohortOptions.from_values(values), TrainingConfig(method="unet"), tmp_path / "run")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/split.csv").write_text("user")
    with pytest.raises(InputError, match=r"split\.csv: is not an output"):
        training.prepare_cohort_dataset(*arguments)
    (tmp_path / "run/split.csv").write_text("subject,side\n")
    training.prepare_cohort_dataset(*arguments)
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["split.csv"]
    assert len(list(tmp_path.glob("run.cache/*/sub-*/alignment.json"))) == 2
