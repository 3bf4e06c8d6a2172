"""The pipeline through Slurm and the container engines."""

import csv
import os
import re
import sys
from pathlib import Path

import pytest
from pipeline_runs import create_runner, find_nextflow
from requirements import find_niftyreg_directory, install_tool

from regpipe import __version__
from regpipe.cli.simulate import simulate_cohort
from regpipe.core.tools import ANTS
from regpipe.pipeline.launch import get_pipeline_directory

pytestmark = pytest.mark.cluster

BASELINES = ("ants", "niftyreg", "elastix")
METHODS = ("solver", "groupnet", *BASELINES)
QUEUES = ("--queue", "cpu", "--gpu_queue", "gpu")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """The demo cohort, and a second samplesheet with one group, outside every work directory."""
    directory = tmp_path_factory.mktemp("scans") / "cohort"
    simulate_cohort(directory)
    header, *rows = (directory / "scans.csv").read_text().splitlines(keepends=True)
    (directory / "one_group.csv").write_text("".join([header, *(row for row in rows if row.startswith("003"))]))
    return directory


@pytest.fixture(scope="module")
def run_on_cluster(cluster):
    """Nextflow as on a head node, which has no regpipe."""
    variables = dict(cluster.variables)
    search_path = [find_nextflow(), *variables.pop("PATH").split(":")]
    return create_runner(["nextflow", "run", get_pipeline_directory(), "-c", cluster.config], search_path, **variables)


@pytest.fixture(scope="module")
def run_without_containers():
    """With the BLAS kernels that a container selects without the host's settings. Others round differently."""
    install_tool(ANTS)
    with pytest.MonkeyPatch.context() as environment:
        for name in [name for name in os.environ if name.startswith("OPENBLAS_")]:
            environment.delenv(name)
        return create_runner(
            [Path(sys.executable).with_name("regpipe"), "run"], [find_nextflow(), find_niftyreg_directory()]
        )


def list_assignments(run):
    """The partition and image of each process, and of each method's REGISTER."""
    assignments = set()
    for task in run.trace:
        process, tag = re.fullmatch(r".*:(\w+) \((.*)\)", task["name"]).groups()
        name = tag.split()[-1] if process.startswith("REGISTER") else process
        queue = "head" if process in ("SURVEY", "PLAN") else task["queue"]
        assignments.add((name, queue, re.search(rf"regpipe-([\w-]+)[-:]{__version__}", task["container"])[1]))
    return assignments


def read_metrics(run):
    return [row for row in run.read_table("metrics.csv") if row["metric"] != "seconds"]


def test_slurm_and_apptainer_give_the_metrics_of_a_local_run(
    cohort, images, run_on_cluster, run_without_containers, tmp_path_factory
):
    images.build_for_apptainer("cpu", "cuda", *BASELINES)
    tables = ("--input", cohort / "scans.csv", "--surgeries", cohort / "surgeries.csv")
    options = (*tables, "--methods", ",".join(METHODS), "--device", "cpu", "--tissue", "atropos")

    directory = tmp_path_factory.mktemp("slurm")
    run = run_on_cluster(
        directory, *options, "-profile", "slurm,apptainer,gpu", "--image_dir", images.directory, *QUEUES
    )
    assert run.status == 0
    assert list_assignments(run) == {
        *((name, "head", "cpu") for name in ("SURVEY", "PLAN")),
        *((name, "cpu", "cpu") for name in ("PREPROCESS", "ALIGN", "solver", "GROWTH", "COLLECT", "REPORT")),
        ("TISSUE", "cpu", "ants"),
        *((name, "cpu", name) for name in BASELINES),
        ("groupnet", "gpu", "cuda"),
    }
    assert list(directory.glob("work/cache/numba/**/*.nbc"))

    local_run = run_without_containers(tmp_path_factory.mktemp("local_run"), *options)
    assert local_run.status == 0
    assert {row["method"] for row in local_run.read_table("metrics.csv")} == {*METHODS}
    assert read_metrics(run) == read_metrics(local_run)
    assert run.read_table("growth.csv") == local_run.read_table("growth.csv")


def test_gpu_tasks_request_and_receive_a_gpu(cohort, images, run_on_cluster, tmp_path):
    """With stubs, so that the CPU image can substitute for the others."""
    from preprocessing.segmentation.tiny_models import train_nnunet

    (image,) = images.build_for_apptainer("cpu")
    (tmp_path / "images").mkdir()
    for name in ("cpu", "cuda", "segmenters"):
        (tmp_path / f"images/regpipe-{name}-{__version__}.sif").symlink_to(image)
    with (tmp_path / "scans.csv").open("w") as file:
        scans = [(subject, day, day, cohort / "003/v1/flair.nii.gz") for subject in "abc" for day in (0, 100)]
        csv.writer(file).writerows([("subject", "session", "date", "flair"), *scans])
    options = ("--input", "scans.csv", "--group_size", "2", "--tissue", "none", "--methods", "unet", "--train", "true")
    site_options = ("-profile", "gpu,apptainer,slurm", "--image_dir", "images", *QUEUES, "--account", "lab")
    run = run_on_cluster(tmp_path, "-stub", *options, *site_options, "--tumor_model", train_nnunet(tmp_path / "model"))
    assert run.status == 0
    on_gpu = {("SEGMENT_TUMOR", "gpu", "segmenters"), ("TRAIN", "gpu", "cuda"), ("unet", "gpu", "cuda")}
    assert {assignment for assignment in list_assignments(run) if assignment[1] == "gpu"} == on_gpu
    for task in run.trace:
        wrapper = next(tmp_path.glob(f"work/{task['hash']}*/.command.run")).read_text()
        assert ("--gres=gpu:1" in wrapper) == (" --nv " in wrapper) == (task["queue"] == "gpu")
        assert ("--account=lab" in wrapper) == ("#SBATCH" in wrapper) == (not task["name"].startswith("PLANNING"))
        assert "CUDA_VISIBLE_DEVICES" in wrapper


@pytest.mark.parametrize("engine", ["podman", "docker", "singularity"])
def test_the_test_profile_runs_in_each_engine(engine, images, run_on_cluster, tmp_path):
    images.build_for_apptainer("cpu")
    site_options = ("-profile", f"test,{engine}", "--image_dir", images.directory)
    run = run_on_cluster(tmp_path, *site_options, "--tissue", "none", "--group_size", "all")
    assert run.status == 0
    assert {row["subject"] for row in run.read_table("growth.csv")} == {"001", "002"}


def test_a_registry_may_end_in_a_slash(cohort, images, run_on_cluster, tmp_path):
    images.build_for_podman("cpu")
    site_options = ("-profile", "podman", "--registry", "localhost/")
    run = run_on_cluster(tmp_path, "-stub", "--input", cohort / "one_group.csv", "--tissue", "none", *site_options)
    assert run.status == 0
    assert {task["container"] for task in run.trace} == {f"localhost/regpipe-cpu:{__version__}"}


def test_a_partition_that_slurm_rejects_is_named(cohort, images, run_on_cluster, tmp_path):
    images.build_for_apptainer("cpu")
    site_options = ("-profile", "slurm,apptainer", "--image_dir", images.directory, "--queue", "nowhere")
    run = run_on_cluster(tmp_path, "-stub", "--input", cohort / "one_group.csv", "--tissue", "none", *site_options)
    assert run.status == 1
    assert "invalid partition specified: nowhere" in run.output
