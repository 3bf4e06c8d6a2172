import json
import sys
from contextlib import chdir
from itertools import count
from pathlib import Path

import pytest
from pipeline_runs import create_runner, find_nextflow
from requirements import run_install_script

from regpipe.cli.planning import plan_cohort
from regpipe.pipeline.jobs import PlanJob, SurveyJob, decode_json, encode_json
from regpipe.pipeline.launch import get_pipeline_directory
from regpipe.pipeline.planning.plan import Plan
from regpipe.pipeline.tasks.plan import list_input_files


@pytest.fixture(scope="session")
def nextflow_directory():
    return find_nextflow()


@pytest.fixture(scope="session")
def regpipe_run(nextflow_directory):
    """`regpipe run`, from an environment that is not activated."""
    return create_runner([Path(sys.executable).with_name("regpipe"), "run"], [nextflow_directory])


@pytest.fixture(scope="session")
def nextflow_run(nextflow_directory):
    return create_runner(
        ["nextflow", "run", get_pipeline_directory()], [Path(sys.executable).parent, nextflow_directory]
    )


@pytest.fixture(scope="session")
def strict_nextflow_run():
    """With the parser, and the options as text, that are the default from Nextflow 26.04."""
    command = [run_install_script("nextflow", "25.04.4") / "nextflow", "run", get_pipeline_directory()]
    strict = {"NXF_SYNTAX_PARSER": "v2", "NXF_DISABLE_PARAMS_TYPE_DETECTION": "true"}
    return create_runner(command, [Path(sys.executable).parent], **strict)


@pytest.fixture
def run_task(tmp_path):
    """Runs a task's function without Nextflow, in a work directory laid out as Nextflow's. Returns its `out`."""
    numbers = count()

    def run_task(task, job, upstream=()):
        directory = tmp_path / f"work/{next(numbers)}"
        links = {f"inputs/{n}/{path.name}": path for n, path in enumerate(map(Path, job.files.values()), 1)}
        links |= {f"upstream/{n}": path for n, path in enumerate(upstream, 1)}
        for name, target in links.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).symlink_to(target)
        directory.mkdir(parents=True, exist_ok=True)
        with chdir(directory):
            task(decode_json(encode_json(job), type(job)))
        return directory / "out"

    return run_task


@pytest.fixture
def run_planning(tmp_path, run_task):
    """Runs SURVEY and PLAN on options given as text. Returns the plan and PLAN's `out`."""

    def run_planning(options, corrections=(), on_gpu_nodes=False, in_containers=False):
        survey = run_task(list_input_files, SurveyJob(options=options))
        paths = json.loads((survey / "intermediate/survey.json").read_text())["paths"]
        job = PlanJob(
            options=options,
            real_paths={path: path if Path(path).exists() else None for path in paths},
            corrections=corrections,
            outdir=tmp_path / "results",
            on_gpu_nodes=on_gpu_nodes,
            in_containers=in_containers,
        )
        output = run_task(plan_cohort, job)
        return decode_json((output / "intermediate/plan.json").read_bytes(), Plan), output

    return run_planning
