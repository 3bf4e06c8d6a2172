"""Run time and memory of each command, compared with an equivalent tool or with its file I/O time, in Markdown.

    python benchmarks/timing.py --inputs timing-inputs [ROW...]

The inputs are written once, from $REGPIPE_SHARED/data. `apply` needs antsApplyTransforms on PATH, and `run` nextflow.
Every command uses all the cores in this process's affinity mask: choose them with taskset.
"""

import argparse
import compileall
import json
import math
import os
import shutil
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

# A child inherits its parent's peak memory, so this process imports nothing large.
from case_files import DATA_DIRECTORY, REGPIPE, build_register_arguments
from processes import BENCHMARKS_DIRECTORY, Cost, measure_process, run_benchmark_script

ROOT = BENCHMARKS_DIRECTORY.parent
REPEAT_COUNT, MAX_REPEATED_SECONDS = 3, 5


class Row(NamedTuple):
    title: str
    cost: Cost
    reference: str
    reference_seconds: float


def measure_median(*command: object, directory: Path | None = None, stdin: str = "") -> Cost:
    """The median of `REPEAT_COUNT` runs, or one run of a slow command."""
    costs = [measure_process(*command, directory=directory, stdin=stdin)[0]]
    while len(costs) < REPEAT_COUNT and costs[0].seconds < MAX_REPEATED_SECONDS:
        costs.append(measure_process(*command, directory=directory, stdin=stdin)[0])
    return sorted(costs)[len(costs) // 2]


def run_probe(*arguments: object) -> list[Cost]:
    process_cost, output = measure_process(sys.executable, BENCHMARKS_DIRECTORY / "timing_probes.py", *arguments)
    return [Cost(*times, process_cost.peak_gb) for times in json.loads(output)]


@cache
def time_import(module: str) -> float:
    return measure_median(sys.executable, "-c", f"import {module}").seconds


def time_image_io(output_directory: Path, *arguments: object) -> tuple[str, float]:
    input_paths = [argument for argument in arguments if str(argument).endswith(".gz")]
    costs = run_probe("gzip", output_directory, *input_paths)
    return "Files", time_import("numpy") + sum(cost.seconds for cost in costs)


def time_table_io(table_path: Path) -> tuple[str, float]:
    return "Tables", time_import("csv") + run_probe("csv", table_path)[0].seconds


class Benchmark:
    """Each `time_<ROW>` method yields rows of the table."""

    def __init__(self, inputs_directory: Path, work_directory: Path) -> None:
        self._inputs_directory, self._work_directory = inputs_directory, work_directory
        self._simulation_costs: dict[str, Cost] = {}

    def time_help(self) -> Iterator[Row]:
        yield Row("`--help`", measure_median(REGPIPE, "--help"), "`import typer`", time_import("typer"))

    def time_triplet(self) -> Iterator[Row]:
        case_directory, core_count = self._prepare_input("triplet"), len(os.sched_getaffinity(0))
        scores = run_benchmark_script("greedy_reference.py", case_directory, "--threads", core_count)
        reference, output_options = (
            ("greedy", scores["seconds"]),
            ["--no-report", "--out", self._work_directory / "first"],
        )
        command = [REGPIPE, "register", *build_register_arguments(case_directory), *output_options]
        yield Row("`register --no-report`, 3 scans", measure_median(*command), *reference)
        cost, _ = measure_process("env", f"NUMBA_CACHE_DIR={self._work_directory}", *command)
        yield Row("The same, first run", cost, *reference)
        yield Row("The same, `--method groupnet`", measure_median(*command, "--method", "groupnet"), *reference)

    def time_prepared(self) -> Iterator[Row]:
        triplet, thick = map(self._prepare_input, ("triplet", "thick"))
        pair_arguments = build_register_arguments(triplet, step=2)
        yield self._time_register("`register --no-report`, 2 scans", *pair_arguments, "--no-report")
        yield self._time_register(
            "`register --no-report`, 6 mm slices", *build_register_arguments(thick), "--no-report"
        )
        yield self._time_register("`register`, 3 scans", *build_register_arguments(triplet))
        unmasked_arguments = build_register_arguments(triplet, with_tumor_masks=False)
        yield self._time_register("`register`, 3 scans, no tumor masks", *unmasked_arguments)

    def time_fine(self) -> Iterator[Row]:
        arguments = build_register_arguments(self._prepare_input("fine"))
        yield self._time_register("`register --no-report`, 0.5 mm", *arguments, "--no-report")
        yield self._time_register("`register`, 0.5 mm", *arguments)

    def time_thirty(self) -> Iterator[Row]:
        arguments = build_register_arguments(self._prepare_input("thirty"))
        yield self._time_register("`register --no-report`, 30 scans", *arguments, "--no-report")
        yield self._time_register("`register`, 30 scans", *arguments)

    def time_raw(self) -> Iterator[Row]:
        scans = sorted(DATA_DIRECTORY.glob("longitudinal/patient12/*FLAIR.nii.gz"))
        yield self._time_register("`register`, 2 raw scans", *scans)

    def time_api(self) -> Iterator[Row]:
        call, solver, metrics, growth = run_probe("api", self._prepare_input("triplet"))
        yield Row("`regpipe.register`, 3 scans, second call", call, "Its solver", solver.seconds)
        for name, cost in {"compute_group_metrics": metrics, "measure_growth": growth}.items():
            yield Row(f"`{name}` of its result", cost._replace(peak_gb=math.nan), "Its solver", solver.seconds)

    def time_apply(self) -> Iterator[Row]:
        first, _, last, *_ = arguments = build_register_arguments(self._prepare_input("triplet"))
        result, output_path = self._work_directory / "applied", self._work_directory / "resampled.nii.gz"
        measure_process(REGPIPE, "register", *arguments, "--no-report", "--out", result)
        fields = ["-t", result / "scan3_from_mean.nii.gz", "-t", result / "scan1_to_mean.nii.gz"]
        ants = measure_median(
            "antsApplyTransforms", "-d", 3, "--float", "-i", first, "-r", last, *fields, "-o", output_path
        )
        cost = measure_median(REGPIPE, "apply", result, first, "--from", 1, "--to", 3, "--out", output_path)
        yield Row("`apply`, a scan to another session", cost, "antsApplyTransforms", ants.seconds)

    def time_simulate(self) -> Iterator[Row]:
        cost = self._simulate_once("subject")
        yield Row("`simulate`, 1 subject", cost, *time_image_io(self._work_directory / "subject"))

    def time_brats(self) -> Iterator[Row]:
        cases, output_directory = self._work_directory / "resection", self._work_directory / "brats"
        cost = self._simulate_once(cases.name, "--resections")
        yield Row("`simulate --resections`, 1 subject", cost, *time_image_io(cases))
        cost, _ = measure_process(REGPIPE, "brats-reg", cases, "--out", output_directory)
        yield Row("`brats-reg`, that subject", cost, *time_image_io(output_directory, *cases.glob("BraTSReg*/*.gz")))

    def time_train(self) -> Iterator[Row]:
        options = ["--method", "groupnet", "--simulated", "--epochs", 1, "--steps-per-epoch", 3, "--device", "cpu"]
        cost, _ = measure_process(REGPIPE, "train", *options, "--out", self._work_directory / "trained")
        yield Row("`train`, groupnet, 3 simulated steps", cost, "`import torch`", time_import("torch"))

    def time_run(self) -> Iterator[Row]:
        self._simulate_once("subject")
        directory = self._work_directory / "subject"
        (directory / "empty.nf").write_text("workflow {}\n")
        empty_cost, _ = measure_process("nextflow", "run", "empty.nf", directory=directory)
        command = [REGPIPE, "run", "--input", "scans.csv", "--tissue", "none"]
        for title, options in (("`run`, that subject's 4 scans", []), ("The same with `-resume`", ["-resume"])):
            cost, _ = measure_process(*command, *options, directory=directory)
            yield Row(title, cost, "An empty workflow", empty_cost.seconds)

    def time_cohort(self) -> Iterator[Row]:
        cohort, work_directory = self._prepare_input("cohort"), self._work_directory
        groups_path, metrics_path = work_directory / "groups.csv", work_directory / "collect/out/results/metrics.csv"
        tables = ["--input", cohort / "scans.csv", "--surgeries", cohort / "surgeries.csv"]
        cost = measure_median(REGPIPE, "groups", *tables, "--out", groups_path)
        yield Row("`groups`, 600 subjects", cost, *time_table_io(groups_path))
        jobs = run_benchmark_script("timing_inputs.py", "jobs", cohort)

        def measure_task(name: str, *upstream_outputs: Path) -> Cost:
            (links := work_directory / name / "upstream").mkdir(parents=True)
            for number, directory in enumerate(upstream_outputs, 1):
                (links / str(number)).symlink_to(directory)
            script = ROOT / "bin" / f"regpipe-{name}"
            return measure_median(sys.executable, script, directory=links.parent, stdin=json.dumps(jobs[name]))

        yield Row("Their task PLAN", measure_task("plan"), *time_table_io(groups_path))
        cost = measure_task("collect", work_directory / "plan/out", *cohort.glob("batches/*/out"))
        reference = time_table_io(metrics_path)
        yield Row("Their task COLLECT", cost, *reference)
        cost = measure_median(REGPIPE, "compare", metrics_path, "--out", work_directory / "compared")
        yield Row("Their `compare`", cost, *reference)
        cost = measure_task("report", work_directory / "collect/out")
        yield Row("Their task REPORT: `compare` and the page", cost, *reference)

    def _prepare_input(self, name: str) -> Path:
        """The directory of an input of timing_inputs.py, which is written on first use."""
        directory = self._inputs_directory / name
        if not (directory / "done").exists():
            if name in ("fine", "thick"):
                self._prepare_input("triplet")
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            measure_process(sys.executable, BENCHMARKS_DIRECTORY / "timing_inputs.py", name, directory)
            (directory / "done").touch()
        return directory

    def _time_register(self, title: str, *arguments: object) -> Row:
        output_directory = self._work_directory / "result"
        cost = measure_median(REGPIPE, "register", *arguments, "--out", output_directory)
        return Row(title, cost, *time_image_io(output_directory, *arguments))

    def _simulate_once(self, name: str, *options: str) -> Cost:
        if name not in self._simulation_costs:
            command = [REGPIPE, "simulate", "--patients", 1, "--seed", 47, *options]
            self._simulation_costs[name], _ = measure_process(*command, "--out", self._work_directory / name)
        return self._simulation_costs[name]


def format_number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.{1 if value >= 3 else 2}f}"


def print_cells(*cells: str | float) -> None:
    print("|", " | ".join(cell if isinstance(cell, str) else format_number(cell) for cell in cells), "|", flush=True)


def main() -> None:
    names = [name.removeprefix("time_") for name in vars(Benchmark) if name.startswith("time_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"by default all: {', '.join(names)}")
    parser.add_argument("--inputs", type=Path, required=True, help="the directory that caches the inputs")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(names):
        parser.error(f"unknown rows: {', '.join(unknown)}")
    compileall.compile_dir(ROOT / "regpipe", quiet=1)  # as an installation does
    print_cells("", "Seconds", "CPU seconds", "GB", "Reference", "Its seconds", "Ratio")
    print_cells(*["---"] * 7)
    with TemporaryDirectory() as work_directory:
        benchmark = Benchmark(arguments.inputs.resolve(), Path(work_directory))
        for name in arguments.rows or names:
            for title, cost, reference, reference_seconds in getattr(benchmark, f"time_{name}")():
                print_cells(title, *cost, reference, reference_seconds, cost.seconds / reference_seconds)


if __name__ == "__main__":
    main()
