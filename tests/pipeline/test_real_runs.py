"""The complete pipeline on images, under Nextflow."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from bids_validator import list_bids_errors
from phantom import read_decompressed
from preprocessing.segmentation.tiny_models import train_hd_bet, train_nnunet

from regpipe import __version__
from regpipe.data.identifiers import to_bids_label
from regpipe.io.checkpoint import read_checkpoint
from regpipe.io.images.nifti import write_image
from regpipe.io.images.reader import read_image
from regpipe.simulation.cohort import write_cohort

DEMO_OPTIONS = ("--input", "cohort/scans.csv", "--surgeries", "cohort/surgeries.csv", "--methods", "solver,affine")
GROUPS = ["001+v1+v2+v3", "001+v1+v2+v4", "001+v1+v3+v4", "001+v2+v3+v4", "002+v3+v4+v5", "003+v1+v2+v3"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    write_cohort(directory / "cohort", 3, 0)
    return directory


@pytest.fixture(scope="module")
def demo(directory, regpipe_run):
    run = regpipe_run(directory, *DEMO_OPTIONS)
    assert run.status == 0
    return run


def get_metric(run, name, method="solver"):
    """A metric's values for each group."""
    values = defaultdict(list)
    for row in run.read_table("metrics.csv"):
        if (row["metric"], row["method"]) == (name, method):
            values[row["group"]].append(float(row["value"]))
    return values


def test_results_pass_the_bids_validator(demo):
    assert list_bids_errors(demo.outdir) == []


def test_each_session_in_a_group_is_preprocessed_once(demo):
    sessions = [name for name in demo.list_tasks("COMPLETED") if name.startswith("PREPROCESS")]
    assert sessions == sorted(
        {f"PREPROCESS ({row['subject']} {row['session']})" for row in demo.read_table("groups.csv")}
    )
    assert [(row["subject"], row["session"]) for row in demo.read_table("groups_left_out.csv")] == [
        ("002", "v1"),
        ("002", "v2"),
    ]
    assert demo.read_table("failed.csv") == []


def test_the_solver_lowers_the_landmark_error_and_does_not_fold(demo):
    linear, deformable = get_metric(demo, "landmark_error_mm", "affine"), get_metric(demo, "landmark_error_mm")
    assert list(deformable) == GROUPS
    for group in GROUPS:
        assert np.mean(deformable[group]) < 0.37 * np.mean(linear[group])
        assert max(get_metric(demo, "folding_percent")[group]) == 0


def test_the_cohort_table_names_each_scan_by_its_session(demo, directory):
    rows = [row for row in demo.read_table("metrics.csv") if row["metric"] == "tumor_ml"]
    assert len(rows) == 2 * 3 * len(GROUPS)
    for row in rows:
        mask = read_image(directory / "cohort" / row["subject"] / row["session"] / "tumor_mask.nii.gz")
        assert float(row["value"]) == pytest.approx(mask.nonzero_ml, rel=0.01)


def test_published_results_are_self_contained(demo, directory):
    manifests = sorted(demo.outdir.glob("sub-*/groups/*/*/result.json"))
    assert len(manifests) == 2 * len(GROUPS)
    for path in manifests:
        for name in (name for scan in json.loads(path.read_text())["scans"] for name in scan.values()):
            assert (path.parent / name).resolve(strict=True).is_relative_to(demo.outdir)
    image = read_image(manifests[-1].parent / json.loads(manifests[-1].read_text())["scans"][1]["image"])
    original = read_image(directory / "cohort/003/v2/flair.nii.gz")
    assert image.grid.matches(original.grid)
    assert np.array_equal(image.data, original.data)


def test_published_files_are_not_linked_and_have_no_absolute_path(demo, directory):
    for path in filter(Path.is_file, demo.outdir.rglob("*")):
        assert path.stat().st_nlink == 1
        assert str(directory).encode() not in path.read_bytes(), path


def test_growth_is_reported_once_for_each_later_session_of_an_interval(demo):
    rows = demo.read_table("growth.csv")
    assert [(row["subject"], row["first_session"], row["later_session"]) for row in rows] == [
        *(("001", "v1", later) for later in ("v2", "v3", "v4")),
        *(("002", "v3", later) for later in ("v4", "v5")),
        *(("003", "v1", later) for later in ("v2", "v3")),
    ]
    assert rows[:3] == demo.read_table("sub-001/growth.csv")
    volumes = {
        (r["subject"], r["session"]): float(r["value"])
        for r in demo.read_table("metrics.csv")
        if r["metric"] == "tumor_ml"
    }
    for row in rows:
        change = volumes[row["subject"], row["later_session"]] - volumes[row["subject"], row["first_session"]]
        parts = float(row["expansion_ml"]) + float(row["infiltration_ml"]) - float(row["regression_ml"])
        assert parts == pytest.approx(change, rel=0.02, abs=0.1)
    assert [row["days"] for row in rows[:3]] == ["120", "260", "400"]


def test_the_results_are_bids_derivatives_that_say_what_made_them(demo):
    (generator,) = json.loads((demo.outdir / "dataset_description.json").read_text())["GeneratedBy"]
    assert (generator["Version"], generator["Options"]["recovery_days"]) == (__version__, 90)
    assert f'regpipe: "{__version__}"' in (demo.outdir / "pipeline_info/versions.yml").read_text()
    assert (demo.outdir / "participants.tsv").read_text().splitlines()[:2] == [
        "participant_id\tsubject",
        "sub-001\t001",
    ]
    anat, icbm = demo.outdir / "sub-003/ses-v2/anat", "space-MNI152NLin2009aSym"
    assert {path.name.removeprefix("sub-003_ses-v2_").removesuffix(".nii.gz") for path in anat.glob("*.nii.gz")} == {
        *("desc-input_FLAIR", "desc-preproc_FLAIR", "label-brain_mask", "label-tumor_mask", "dseg"),
        *(f"{icbm}_desc-preproc_FLAIR", f"{icbm}_label-brain_mask", f"{icbm}_label-tumor_mask"),
    }
    assert json.loads((anat / "sub-003_ses-v2_label-tumor_mask.json").read_text())["Origin"] == "supplied"


def test_the_report_compares_the_methods_and_links_each_subject(demo):
    assert {row["label"] for row in demo.read_table("metrics.csv") if row["metric"] == "dice"} >= {"CSF", "GM", "WM"}
    assert "affine" in (demo.outdir / "comparison/summary.md").read_text()
    links = re.findall(r'href="\./(sub-[^"]+)"', (demo.outdir / "report.html").read_text())
    assert {(demo.outdir / link).resolve(strict=True).parent.name for link in links} == {
        "sub-001",
        "sub-002",
        "sub-003",
    }


def test_resume_reruns_nothing(demo, directory, regpipe_run):
    resumed = regpipe_run(directory, *DEMO_OPTIONS, "-resume")
    assert resumed.status == 0
    assert resumed.list_tasks("CACHED") == demo.list_tasks("COMPLETED")
    assert resumed.list_tasks("COMPLETED") == []


def test_a_killed_run_leaves_only_complete_files_and_resumes_to_the_same_results(
    demo, directory, tmp_path, nextflow_directory, regpipe_run
):
    header, *rows = (directory / "cohort/scans.csv").read_text().splitlines(keepends=True)
    (directory / "cohort/third.csv").write_text("".join([header, *(row for row in rows if row.startswith("003"))]))
    options = ("--input", directory / "cohort/third.csv", *DEMO_OPTIONS[4:])
    command = [sys.executable, "-m", "regpipe", "run", "-ansi-log", "false", "--outdir", "my results", *options]
    variables = os.environ | {"PATH": f"{nextflow_directory}{os.pathsep}{os.environ['PATH']}"}
    with subprocess.Popen(command, cwd=tmp_path, env=variables, start_new_session=True) as process:
        while process.poll() is None and not any(tmp_path.glob("my results/sub-003/groups/*/*/*.nii.gz")):
            time.sleep(0.002)
        subprocess.run(["pkill", "-KILL", "--session", str(process.pid)], check=True)
    assert process.returncode == -signal.SIGKILL

    def read_images(outdir):
        return {path.relative_to(outdir): read_decompressed(path) for path in outdir.glob("sub-003/**/[!.]*.nii.gz")}

    complete, killed = read_images(demo.outdir), read_images(tmp_path / "my results")
    assert killed.items() < complete.items()
    for manifest in tmp_path.glob("my results/**/result.json"):
        assert all(
            (manifest.parent / name).exists() for s in json.loads(manifest.read_text())["scans"] for name in s.values()
        )
    resumed = regpipe_run(tmp_path, *options, "-resume")
    assert resumed.status == 0
    assert "ALIGN (003)" in resumed.list_tasks("CACHED")
    assert read_images(resumed.outdir) == complete
    assert not list(resumed.outdir.rglob("*.part"))


def test_segmenters_make_the_missing_masks_and_a_preserved_tumor_gets_no_expansion(directory, tmp_path, regpipe_run):
    models, tumor_model = train_hd_bet(tmp_path / "models").parent, train_nnunet(tmp_path / "tumor model")
    subject = directory / "cohort/003"
    (tmp_path / "scans.csv").write_text(
        "subject,session,date,flair,brain_mask,tumor_mask\n"
        f"p,1,0,{subject}/v1/flair.nii.gz,{subject}/v1/brain_mask.nii.gz,{subject}/v1/tumor_mask.nii.gz\n"
        f"p,2,330,{subject}/v3/flair.nii.gz,,\n"
    )
    options = ("--group_size", "2", "--tissue", "none", "--models", models, "--tumor_model", tumor_model)
    run = regpipe_run(tmp_path, "--input", "scans.csv", "--preserve_tumor_volume", *options)
    assert run.status == 0
    assert [task for task in run.list_tasks("COMPLETED") if "SEGMENT" in task] == [
        "SEGMENT_BRAIN (p 2)",
        "SEGMENT_TUMOR (p 2)",
    ]
    supplied, computed = (
        session["sources"] for session in json.loads(next(run.outdir.rglob("result.json")).read_text())["visits"]
    )
    assert supplied == {"brain": "supplied", "tumor": "supplied"}
    assert (computed["brain"].split()[0], computed["tumor"].split()[0]) == ("HD-BET", "nnU-Net")
    (growth,) = run.read_table("growth.csv")
    assert float(growth["tumor_ml"]) == pytest.approx(read_image(subject / "v3/tumor_mask.nii.gz").nonzero_ml, rel=0.3)
    assert growth["expansion_ml"] == ""
    assert json.loads(next(run.outdir.rglob("result.json")).read_text())["preserve_tumor_volume"]
    assert all("preserved" in (run.outdir / page).read_text() for page in ("report.html", "sub-p/report.html"))


def test_training_reuses_the_preprocessing_and_evaluates_on_the_test_subject(demo, directory, regpipe_run):
    options = (*DEMO_OPTIONS[:4], "--methods", "unet", "--no-refine", "-resume")
    trained = regpipe_run(directory, *options, "--train", "--train-options", "--spacing 4 --epochs 1", outdir="trained")
    assert trained.status == 0
    assert not [
        name for name in trained.list_tasks("COMPLETED") if name.startswith(("PREPROCESS", "TISSUE", "ALIGN", "GROWTH"))
    ]
    splits = {row["side"]: row["subject"] for row in trained.read_table("split.csv")}
    assert splits.keys() == {"training", "validation", "test"}
    assert list(get_metric(trained, "landmark_error_mm", "unet")) == [g for g in GROUPS if g.startswith(splits["test"])]
    assert trained.read_table("failed.csv") == []

    weights = trained.outdir / "training/unet/weights.safetensors"
    assert read_checkpoint(weights).metadata["data"].endswith("of 1 patients")
    with_weights = regpipe_run(directory, *options, "--weights", weights, "--max_span_days", "270", outdir="given")
    assert with_weights.status == 0
    unscored = {row["subject"] for row in with_weights.read_table("training_subjects.csv")}
    assert unscored == {row["subject"] for row in with_weights.read_table("groups.csv")} - {splits["test"]}
    assert not unscored & {row["subject"] for row in with_weights.read_table("metrics.csv")}
    manifest = json.loads(next(with_weights.outdir.glob("sub-001/groups/*/unet/result.json")).read_text())
    assert (manifest["weights"], manifest["refined"]) == (read_checkpoint(weights).checksum, False)


def test_a_pair_across_a_surgery_is_registered_and_gets_no_growth(directory, regpipe_run):
    options = ("--across_surgery", "--min_span_days", "400", "--tissue", "none")
    run = regpipe_run(directory, *DEMO_OPTIONS[:4], *options, outdir="across")
    assert run.status == 0
    (before,), (after,) = (get_metric(run, f"landmark_error{when}_mm")["002+v1+v5"] for when in ("_before", ""))
    assert after < 0.7 * before
    assert run.read_table("growth.csv") == run.read_table("failed.csv") == []
    assert not list(run.outdir.rglob("*infiltration*"))
    assert "a surgery lies between" in (run.outdir / "sub-002/report.html").read_text()
    page = (run.outdir / "report.html").read_text()
    assert "has no surgery" in page
    assert "Growth was measured" not in page
    assert "with no surgery between them" not in page


def test_invalid_scans_are_excluded_with_their_reasons_and_the_rest_finishes(directory, tmp_path, regpipe_run):
    shutil.copytree(directory / "cohort/003", tmp_path / "003")
    (tmp_path / "cut.nii.gz").write_bytes((tmp_path / "003/v1/flair.nii.gz").read_bytes()[:5000])
    scan = read_image(tmp_path / "003/v1/flair.nii.gz")
    speck = np.zeros(scan.grid.shape, bool)
    speck[tuple(slice(size // 2, size // 2 + 2) for size in speck.shape)] = True
    write_image(tmp_path / "speck.nii.gz", scan.with_data(speck))
    noise = np.random.default_rng(0).uniform(50, 150, speck.shape).astype(np.float32)
    write_image(tmp_path / "noise.nii.gz", scan.with_data(noise))
    (tmp_path / "scans.csv").write_text(
        "subject,session,date,flair,brain_mask\n"
        "Café B,1,0,003/v1/flair.nii.gz,003/v1/brain_mask.nii.gz\n"
        "Café B,cut,50,cut.nii.gz,\n"
        "Café B,speck,60,003/v1/flair.nii.gz,speck.nii.gz\n"
        "Café B,noise,70,noise.nii.gz,003/v1/brain_mask.nii.gz\n"
        "Café B,2,100,003/v2/flair.nii.gz,003/v2/brain_mask.nii.gz\n",
        encoding="utf-8",
    )
    run = regpipe_run(tmp_path, "--input", "scans.csv", "--group_size", "all", "--tissue", "none")
    assert run.status == 1
    assert run.list_tasks("FAILED") == [f"PREPROCESS ({to_bids_label('Café B')} cut)"]  # once
    (failure,) = run.read_table("failed.csv")
    assert (failure["subject"], failure["session"]) == ("Café B", "cut")
    assert "flair: the file is truncated" in failure["reason"]
    reasons = {row["session"]: row["reason"] for row in run.read_table("groups_left_out.csv")}
    assert list(reasons) == ["cut", "speck", "noise"]
    assert "too small" in reasons["speck"]
    assert [row["session"] for row in run.read_table("groups.csv")] == ["1", "2"]
    assert {row["subject"] for row in run.read_table("metrics.csv")} == {"Café B"}
    assert not get_metric(run, "tumor_ml")


def test_a_mask_corrected_after_review_is_kept_and_reruns_only_what_depends_on_it(directory, tmp_path, regpipe_run):
    for session in ("v1", "v2"):
        anat = tmp_path / f"bids/sub-3/ses-{session}/anat"
        anat.mkdir(parents=True)
        shutil.copy(directory / f"cohort/003/{session}/flair.nii.gz", anat / f"sub-3_ses-{session}_FLAIR.nii.gz")
    (tmp_path / "bids/dataset_description.json").write_text('{"Name": "Glioma", "BIDSVersion": "1.10.0"}')
    (tmp_path / "bids/sub-3/sub-3_sessions.tsv").write_text(
        "session_id\tacq_time\nses-v1\t1925-01-01\nses-v2\t1925-06-01\n"
    )
    (tmp_path / "bids/sub-3/ses-v3/anat").mkdir(parents=True)
    options = ("--input", "bids", "--group_size", "2", "--tissue", "none", "-resume")
    reviewed = regpipe_run(tmp_path, *options, "--until", "preprocess")
    assert reviewed.status == 0
    assert (reviewed.outdir / "sub-3/report.html").exists()
    assert "ses-v3: has no FLAIR" in (reviewed.outdir / "report.html").read_text()
    assert not list(reviewed.outdir.rglob("result.json"))

    mask = reviewed.outdir / "sub-3/ses-v2/anat/sub-3_ses-v2_label-brain_mask.nii.gz"
    shutil.copy(directory / "cohort/003/v2/brain_mask.nii.gz", mask)
    os.utime(mask, (time.time() + 60,) * 2)
    assert "were edited, and would be overwritten" in regpipe_run(tmp_path, *options).output
    (reviewed.outdir / "corrections").mkdir()
    corrected = read_image(mask.rename(reviewed.outdir / "corrections" / mask.name))
    run = regpipe_run(tmp_path, *options)
    assert run.status == 0
    assert run.list_tasks("CACHED") == ["PREPROCESS (3 v1)"]
    assert np.array_equal(read_image(mask).data, corrected.data)
    manifest = json.loads(next(run.outdir.rglob("result.json")).read_text())
    assert [session["sources"]["brain"] for session in manifest["visits"]] == ["built-in", "corrected"]


def test_raw_scans_without_a_tumor_deform_little(tmp_path, shared_directory, nextflow_run):
    rows = [
        f"{subject},{study},{day},{shared_directory}/data/longitudinal/{subject}/{study}_FLAIR.nii.gz\n"
        for subject, days_apart in {"patient01": 203, "patient12": 81}.items()
        for study, day in {"study1": 0, "study2": days_apart}.items()
    ]
    (tmp_path / "scans.csv").write_text("subject,session,date,flair\n" + "".join(rows))
    run = nextflow_run(tmp_path, "--input", "scans.csv", "--group_size", "2", "--tissue", "none")
    assert run.status == 0
    deviations = get_metric(run, "jacobian_sd")
    assert list(deviations) == ["patient01+study1+study2", "patient12+study1+study2"]
    assert all(0 < value < 0.06 for values in deviations.values() for value in values)
