"""Nextflow with stubs in place of the work on images."""

import csv
import fcntl
import json
import re
import shutil
from dataclasses import asdict

import pytest
import typer

from regpipe import __version__
from regpipe.cli.main import app
from regpipe.core.version import compute_source_digest
from regpipe.data.grouping.rules import GroupingRules
from regpipe.data.methods import DEFAULT_PRESET
from regpipe.data.options import CohortOptions
from regpipe.pipeline.launch import get_pipeline_directory

STUB_OPTIONS = ("-stub", "--input", "scans.csv", "--tissue", "none")
SUMMARIES = ["COLLECT (cohort)", "PLAN (cohort)", "REPORT (cohort)", "SURVEY (sheets)"]


def write_cohort(directory, sessions):
    """A samplesheet of (subject, session, day). Every scan and mask is an empty file of the same name."""
    rows = [("subject", "session", "date", "flair", "tumor_mask")]
    for number, session in enumerate(sessions):
        files = [f"l'étude (1)/{number}/{kind}/t1.nii.gz" for kind in ("scan", "mask")]
        rows.append((*session, *files))
        for path in (directory / name for name in files if not (directory / name).exists()):
            path.parent.mkdir(parents=True)
            path.touch()
    with (directory / "scans.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def make_series(subject, count):
    return [(subject, f"v{number}", 100 * number) for number in range(count)]


def list_results(run):
    return sorted(str(path.parent.relative_to(run.outdir)) for path in run.outdir.glob("sub-*/**/result.json"))


def list_superseded(run):
    """The files that the latest such run moved. They are deleted, so that each is listed once."""
    (directory,) = (run.outdir / "superseded").iterdir()
    names = {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}
    shutil.rmtree(directory)
    return names


def test_the_strict_parser_runs_the_pipeline(tmp_path, strict_nextflow_run):
    write_cohort(tmp_path, make_series("007", 3) + make_series("alone", 1))
    options = ("--group_size", "2", "--batch_size", "2", "--methods", "solver,greedy", "--threads", "1")
    run = strict_nextflow_run(tmp_path, *STUB_OPTIONS[:3], *options)
    assert run.status == 0
    groups = ("007+v0+v1", "007+v0+v2", "007+v1+v2")
    assert run.list_tasks("COMPLETED") == sorted(
        [
            *SUMMARIES,
            *(f"{step} (007 v{number})" for step in ("PREPROCESS", "TISSUE") for number in range(3)),
            *("ALIGN (007)", "GROWTH (007)", "REGISTER (007+v0+v1 solver)", "REGISTER (007+v1+v2 solver)"),
            *("REGISTER_BASELINE (007+v0+v1 greedy)", "REGISTER_BASELINE (007+v1+v2 greedy)"),
        ]
    )
    assert list_results(run) == [f"sub-007/groups/{g}/{method}" for g in groups for method in ("greedy", "solver")]


def test_the_strict_parser_trains_then_registers_the_test_subjects(tmp_path, strict_nextflow_run):
    write_cohort(tmp_path, [session for subject in "abcd" for session in make_series(subject, 2)])
    (tmp_path / "surgeries.csv").write_text("subject,date\n" + "".join(f"{subject},50\n" for subject in "abcd"))
    pairs = ("--surgeries", "surgeries.csv", "--across_surgery", "--preserve_tumor_volume", "--methods", "solver,vtn")
    run = strict_nextflow_run(tmp_path, *STUB_OPTIONS, *pairs, "--train", "true", "--train_options=--epochs 1 --seed 3")
    assert run.status == 0
    (test_subject,) = (row["subject"] for row in run.read_table("split.csv") if row["side"] == "test")
    assert list_results(run) == [
        f"sub-{test_subject}/groups/{test_subject}+v0+v1/{method}" for method in ("solver", "vtn")
    ]
    assert (run.outdir / "training/vtn/weights.safetensors").exists()
    (train,) = (task["hash"] for task in run.trace if "TRAIN" in task["name"])
    assert len(list(tmp_path.glob(f"work/{train}*/upstream/*"))) == 3 * 3  # two sessions and their alignment, for each


def test_only_learned_methods_request_a_gpu_if_aliases_share_their_ext_map(tmp_path, regpipe_run):
    """Nextflow 26 gives REGISTER_LEARNED's `ext` to every alias of REGISTER. A wider selector has the same effect."""
    resources = (get_pipeline_directory() / "conf/resources.config").read_text()
    shared, replacement_count = re.subn("withName: REGISTER_LEARNED", "withName: 'REGISTER.*'", resources)
    assert replacement_count == 1
    settings = ["params.on_gpu_nodes = true", "params.on_slurm = false"]  # a -c file cannot read the profile's params
    settings += [shared, "process.queue = { task.ext.gpu ? 'gpu' : 'cpu' }"]
    (tmp_path / "shared.config").write_text("\n".join(settings))
    write_cohort(tmp_path, make_series("a", 4))
    options = ("--methods", "solver,groupnet,greedy", "-profile", "gpu", "-c", "shared.config")
    run = regpipe_run(tmp_path, *STUB_OPTIONS, *options)
    assert run.status == 0
    queues = {task["name"].split()[0].rpartition(":")[2]: task["queue"] for task in run.trace}
    assert queues.pop("REGISTER_LEARNED") == "gpu"
    assert queues["REGISTER"] == queues["REGISTER_BASELINE"] == "cpu"
    assert set(queues.values()) == {"cpu"}


def test_resume_reruns_only_what_a_change_touches(tmp_path, regpipe_run):
    sessions = make_series("a", 3) + make_series("b", 3)
    write_cohort(tmp_path, sessions)
    dicom = tmp_path / "l'étude (1)/5/scan/t1.nii.gz"
    dicom.unlink()
    dicom.mkdir()
    (dicom / "slice").touch()
    first = regpipe_run(tmp_path, *STUB_OPTIONS)
    assert (first.status, len(list_results(first))) == (0, 2)
    assert not [task for task in first.list_tasks("COMPLETED") if "REGISTER" in task]  # GROWTH solves both groups
    write_cohort(tmp_path, [*sessions, ("a", "new", 50)])
    assert regpipe_run(tmp_path, *STUB_OPTIONS, "-resume").list_tasks("COMPLETED") == sorted(
        [*SUMMARIES, "PREPROCESS (a new)", "ALIGN (a)", "GROWTH (a)", "REGISTER (a+v0+new+v1 solver)"]
    )
    assert regpipe_run(tmp_path, *STUB_OPTIONS, "-resume", "--methods", "solver,affine").list_tasks(
        "COMPLETED"
    ) == sorted([*SUMMARIES, "REGISTER (a+v0+new+v1 affine)", "REGISTER (b+v0+v1+v2 affine)"])
    (dicom / "slice").write_text("exported again")
    assert "PREPROCESS (b v2)" in regpipe_run(tmp_path, *STUB_OPTIONS, "-resume").list_tasks("COMPLETED")
    (tmp_path / "release.config").write_text("manifest.version = '99.0'")
    assert (
        "the pipeline is version 99.0" in regpipe_run(tmp_path, *STUB_OPTIONS, "-resume", "-c", "release.config").output
    )


def test_identifiers_stay_text(tmp_path, regpipe_run):
    subject, sessions = "../../l'essai $(touch oops)", ['a "b", c', "../é/*", "`touch oops`;"]
    write_cohort(tmp_path, [(subject, session, 100 * number) for number, session in enumerate(sessions)])
    samplesheet = (tmp_path / "scans.csv").rename(tmp_path / "l'essai scans (2).csv")
    run = regpipe_run(tmp_path, "-stub", "--input", samplesheet, "--group-size", "all")
    assert run.status == 0
    assert [(row["subject"], row["session"]) for row in run.read_table("groups.csv")] == [
        (subject, s) for s in sessions
    ]
    (directory,) = list_results(run)
    assert re.fullmatch(r"sub-lessaitouchoopsx\w+/groups/[\w+]+/solver", directory)
    assert not list(tmp_path.rglob("oops"))
    assert not [script for script in tmp_path.glob("work/*/*/.command.[sr]*") if "touch oops" in script.read_text()]
    links = list(tmp_path.glob("work/*/*/inputs/*/t1.nii.gz"))
    assert len({link.resolve(strict=True) for link in links}) == 6


def test_an_invalid_samplesheet_is_shown_whole_before_any_job(tmp_path, nextflow_run):
    rows = "".join(f"p,{number},{number},gone.nii\n" for number in range(60))
    (tmp_path / "scans.csv").write_text(f"subject,session,date,flair\n{rows}p,x,99,$HOME.nii\n")
    run = nextflow_run(tmp_path, *STUB_OPTIONS)
    assert run.status == 1
    assert run.output.count("flair 'gone.nii': no such file") == 60
    assert "row 62: flair '$HOME.nii': Nextflow cannot take a path with '$' in it" in run.output
    assert run.list_tasks("COMPLETED") + run.list_tasks("FAILED") == ["SURVEY (sheets)", "PLAN (cohort)"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--surgery", "surgeries.csv"), "--surgery: no such option"),
        (("--methods", "solver", "ants"), "'ants' belongs to no option"),
        (("-params-file", "options.json"), "--surgery: no such option"),
        (("-profile", "apptainer", "--image_dir", "nowhere"), "run: containers/build --apptainer"),
    ],
)
def test_an_invalid_option_is_named(tmp_path, nextflow_run, options, message):
    write_cohort(tmp_path, make_series("p", 3))
    (tmp_path / "options.json").write_text('{"surgery": "surgeries.csv"}')
    run = nextflow_run(tmp_path, *STUB_OPTIONS, *options)
    assert run.status == 1
    assert message in run.output


def test_files_of_the_users_own_are_not_overwritten(tmp_path, nextflow_run):
    write_cohort(tmp_path, make_series("p", 3))
    (tmp_path / "my results").mkdir()
    (tmp_path / "my results/growth.csv").write_text("mine")
    assert "growth.csv is not from this pipeline" in nextflow_run(tmp_path, *STUB_OPTIONS).output
    assert (tmp_path / "my results/growth.csv").read_text() == "mine"


def test_a_rerun_supersedes_stale_outputs_and_keeps_valid_ones(tmp_path, regpipe_run):
    write_cohort(tmp_path, [session for subject in "abcd" for session in make_series(subject, 2)])
    first = regpipe_run(tmp_path, *STUB_OPTIONS, "--group_size", "2", "--methods", "solver,affine")
    files = [path for path in first.outdir.rglob("*") if path.is_file()]
    assert {path.stat().st_nlink for path in files} == {1}
    assert not [path for path in files if str(tmp_path).encode() in path.read_bytes()]
    assert not list(first.outdir.glob(".*lock"))
    (first.outdir / "sub-d/notes.txt").write_text("user")

    # Subject a is unchanged, b loses a mask, c has another session and d is removed.
    write_cohort(tmp_path, [*make_series("a", 2), *make_series("b", 2), ("c", "v0", 0), ("c", "v2", 100)])
    rows = (tmp_path / "scans.csv").read_text().replace("l'étude (1)/3/mask/t1.nii.gz", "")
    (tmp_path / "scans.csv").write_text(rows)
    second = regpipe_run(tmp_path, *STUB_OPTIONS, "--group_size", "2")
    assert second.status == 0
    assert list_results(second) == [
        *("sub-a/groups/a+v0+v1/affine", "sub-a/groups/a+v0+v1/solver"),
        *("sub-b/groups/b+v0+v1/solver", "sub-c/groups/c+v0+v2/solver"),
    ]
    superseded = list_superseded(second)
    assert {name for name in superseded if name.startswith(("sub-a", "sub-b"))} == {
        "sub-b/ses-v1/anat/tumor_mask",
        "sub-b/groups/b+v0+v1/affine/result.json",
    }
    assert {"sub-c/ses-v1/anat/flair", "sub-c/groups/c+v0+v1/solver/result.json", "sub-d/growth.csv"} <= superseded
    assert [path.name for path in second.outdir.glob("sub-d/*")] == ["notes.txt"]


def test_an_output_directory_in_use_is_rejected(tmp_path, nextflow_run):
    write_cohort(tmp_path, make_series("p", 3))
    (tmp_path / "my results").mkdir()
    with (tmp_path / "my results/.regpipe-run-lock").open("w") as lock_file:
        fcntl.lockf(lock_file, fcntl.LOCK_EX)
        run = nextflow_run(tmp_path, *STUB_OPTIONS)
    assert (run.status, run.trace) == (1, [])
    assert "another run is writing" in run.output


def test_a_killed_task_is_retried(tmp_path, regpipe_run):
    write_cohort(tmp_path, make_series("p", 3))
    config = "process { withName: ALIGN { beforeScript = { task.attempt == 1 ? 'exit 137' : '' } } }"
    (tmp_path / "kill.config").write_text(f"{config}\nexecutor.cpus = 2")
    switches = (
        "--refine",
        "false",
        "--screening=False",
        "--across_surgery",
        "false",
        "--preserve-tumor-volume",
        "true",
    )
    run = regpipe_run(tmp_path, *STUB_OPTIONS, "-c", "kill.config", *switches)
    assert run.status == 0
    cores = {task["name"].rpartition(":")[2]: int(task["cpus"]) for task in run.trace}
    assert (cores["PREPROCESS (p v0)"], cores["GROWTH (p)"]) == (1, 2)  # a lone subject gets the executor's cores
    given = json.loads((run.outdir / "dataset_description.json").read_text())["GeneratedBy"][0]["Options"]
    assert [given[name] for name in ("refine", "screening", "across_surgery", "preserve_tumor_volume")] == [0, 0, 0, 1]
    assert run.list_tasks("FAILED") == ["ALIGN (p)"]
    assert len(list_results(run)) == 1


def test_a_failed_task_affects_only_what_depends_on_it(tmp_path, regpipe_run):
    tmp_path /= "study [2]"
    write_cohort(tmp_path.parent, make_series("a", 3) + make_series("b", 2))
    tmp_path.mkdir()
    tasks = ["GROWTH (b)", "PREPROCESS (a v1)", "REGISTER_BASELINE (b+v0+v1 greedy)", "TISSUE (b v0)"]
    failing = f"task.name.split(':')[-1] in {tasks}"
    (tmp_path / "fail.config").write_text(f"process.beforeScript = {{ {failing} ? 'exit 1' : '' }}")
    options = ("--input", "../scans.csv", "--group_size", "2", "--methods", "solver,greedy")
    run = regpipe_run(tmp_path, "-stub", "-c", "fail.config", *options)
    assert run.status == 1
    assert run.list_tasks("FAILED") == tasks
    (collect,) = (task["hash"] for task in run.trace if "COLLECT" in task["name"])
    job = json.loads(next(tmp_path.glob(f"work/{collect}*/.command.in")).read_text())
    assert len(job["failures"]) == 4
    assert set(job["failures"][1]["path_names"].values()) == {"work", "flair", "tumor_mask"}
    assert job["source_digest"] == compute_source_digest()
    assert {"sub-a/groups/a+v0+v2/greedy", "sub-b/groups/b+v0+v1/solver"} <= set(list_results(run))
    assert (run.outdir / "report.html").exists()


def test_resume_tries_a_batch_again_until_no_group_fails(tmp_path, regpipe_run):
    write_cohort(tmp_path, make_series("p", 3))
    (tmp_path / "batch.json").write_text('{"failed": {"p+v0+v1+v2": "greedy: did not finish"}}')
    crash = f"mv {tmp_path}/batch.json out/intermediate/batch.json || true"
    (tmp_path / "crash.config").write_text(f"process {{ withName: REGISTER_BASELINE {{ afterScript = '{crash}' }} }}")
    options = (*STUB_OPTIONS, "--methods", "solver,greedy", "-c", "crash.config", "-resume")
    _, second, third = (regpipe_run(tmp_path, *options).list_tasks("COMPLETED") for _ in range(3))
    assert second == ["COLLECT (cohort)", "REGISTER_BASELINE (p+v0+v1+v2 greedy)", "REPORT (cohort)"]
    assert third == []


def test_the_test_profile_needs_no_input(tmp_path, nextflow_run):
    run = nextflow_run(tmp_path, "-stub", "-profile", "test")
    assert run.status == 0
    assert len(list_results(run)) == len({row["group"] for row in run.read_table("groups.csv")}) == 5


def test_the_schema_the_config_and_regpipe_agree():
    schema = json.loads((get_pipeline_directory() / "nextflow_schema.json").read_text())["properties"]
    config = dict(re.findall(r"\n    (\w+) = '?([^'\n]+)", (get_pipeline_directory() / "nextflow.config").read_text()))
    parameters = typer.main.get_command(app).commands["run"].params
    assert {parameter.name: parameter.help for parameter in parameters} | {"help": "Print this list."} == {
        name: option["description"] for name, option in schema.items()
    }
    assert config["version"] == __version__
    defaults = {parameter.name: parameter.default for parameter in parameters}
    for name, value in asdict(CohortOptions()).items():  # a task's defaults are the command's
        if name not in ("space", "threads"):
            assert (",".join(value) or None if isinstance(value, tuple) else value) == defaults[name]
    defaults |= asdict(GroupingRules()) | {"outdir": "results", "preset": DEFAULT_PRESET}
    described = {name: str(option["default"]) for name, option in schema.items() if "default" in option}
    assert described == {name: str(value) for name, value in defaults.items() if value}
    assert all(config[name] in ("null", described.get(name)) for name in defaults)
