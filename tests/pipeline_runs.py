"""Running the pipeline as users do."""

import csv
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from requirements import run_install_script

# subprocess's timeout sends SIGKILL, so Nextflow could not terminate its tasks.
_TIMEOUT_COMMAND = ("timeout", "--foreground", "--kill-after=60", "1200")


@dataclass
class PipelineRun:
    """A finished run of the pipeline, with the rows of Nextflow's trace file."""

    status: int
    output: str
    outdir: Path
    trace: list[dict[str, str]]

    def read_table(self, name):
        with (self.outdir / name).open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    def list_tasks(self, status):
        return sorted(task["name"].rpartition(":")[2] for task in self.trace if task["status"] == status)


def create_runner(command, search_directories, **variables):
    """A function that runs the pipeline by `command`, with `search_directories` first on PATH."""
    search_path = os.pathsep.join(map(str, [*search_directories, *os.get_exec_path()]))
    environment = os.environ | variables | {"PATH": search_path}

    def run_pipeline(directory, *options, outdir="my results"):
        outdir = directory / outdir
        for stale_directory in directory.glob("*/pipeline_info"):
            shutil.rmtree(stale_directory)
        arguments = [*_TIMEOUT_COMMAND, *command, "-ansi-log", "false", "--outdir", outdir, *options]
        process = subprocess.run(arguments, cwd=directory, env=environment, capture_output=True, text=True)
        # Not only in outdir, as 25.04's strict parser hides the command line from the config's plain values.
        traces = [path.read_text().splitlines() for path in directory.glob("*/pipeline_info/trace_*.txt")]
        trace = [task for lines in traces for task in csv.DictReader(lines, delimiter="\t")]
        print(process.stdout, process.stderr)
        return PipelineRun(process.returncode, process.stdout + process.stderr, outdir, trace)

    return run_pipeline


def find_nextflow():
    program_path = shutil.which("nextflow")
    return Path(program_path).parent if program_path else run_install_script("nextflow")
