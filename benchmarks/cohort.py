"""The pipeline's cost for one real subject, and per triplet of a simulated subject with 8 sessions.

taskset -c 0,1 python benchmarks/cohort.py subject     # needs nextflow on PATH
python benchmarks/cohort.py triplets [--pipeline ../regpipe-0.1.0]
"""

import argparse
import csv
import os
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from case_files import DATA_DIRECTORY, REGPIPE
from processes import BENCHMARKS_DIRECTORY, Cost, measure_process

from regpipe.io.tables import write_table
from regpipe.simulation.cohort import Schedule, write_subjects

WEEKS = (13, 45, 49)
FILE_NAMES = {"flair": "flair", "brain_mask": "brain", "tumor_mask": "seg_hdglio"}
SCAN_DAYS = tuple(range(0, 8 * 90, 90))
SEED = 47


def run_pipeline(directory: Path, *options: object) -> tuple[Cost, list[dict[str, str]]]:
    """Run on `directory`/scans.csv. Returns the cost and the trace, whose times are in milliseconds."""
    (directory / "trace.config").write_text("trace.raw = true")
    options = ("--input", "scans.csv", "--tissue", "none", "-c", "trace.config", "-ansi-log", "false", *options)
    cost, _ = measure_process(REGPIPE, "run", *options, directory=directory)
    with max(directory.glob("results/pipeline_info/trace_*.txt")).open() as file:
        return cost, list(csv.DictReader(file, delimiter="\t"))


def compute_cpu_seconds(task: dict[str, str]) -> float:
    return float(task["realtime"]) / 1000 * float(task["%cpu"]) / 100


def compute_group_mb(directory: Path) -> float:
    paths = list(directory.glob("results/sub-*/groups/*/*/*"))
    return sum(path.stat().st_size for path in paths) / len({path.parent for path in paths}) / 1e6


def measure_subject(directory: Path, repeat_count: int) -> None:
    """`run` against `register`, alternately, after one of each that fills the caches."""
    scans, brains, tumors = (
        [DATA_DIRECTORY.resolve() / f"followup/week-{week:03}/{name}.nii.gz" for week in WEEKS]
        for name in FILE_NAMES.values()
    )
    days = [7 * week for week in WEEKS]
    rows = [["048", *row] for row in zip(WEEKS, days, scans, brains, tumors, strict=True)]
    arguments = [*scans, "--brain-masks", *brains, "--tumor-masks", *tumors, "--dates", *days]
    ratios = []
    for index in range(repeat_count + 1):
        write_table((work := directory / str(index)) / "scans.csv", ("subject", "session", "date", *FILE_NAMES), rows)
        register, _ = measure_process(REGPIPE, "register", *arguments, "--out", work / "register")
        run, trace = run_pipeline(work)
        ratios.append(run.seconds / register.seconds)
        costs = (f"{cost.seconds:.1f} s, {cost.cpu_seconds:.1f} CPU s" for cost in (register, run))
        print("register: {}; run: {}".format(*costs), f"in {len(trace)} tasks; ratio {ratios[-1]:.2f}")
    for task in trace:
        print(f"{task['name']}: {float(task['realtime']) / 1000:.1f} s, {compute_cpu_seconds(task):.1f} CPU s")
    print(f"Median ratio: {median(ratios[1:] or ratios):.2f}; the group takes {compute_group_mb(work):.1f} MB")


def measure_triplets(directory: Path) -> None:
    write_subjects(directory, {"001": Schedule(SCAN_DAYS)}, SEED)
    batches = [task for task in run_pipeline(directory, "--threads", 1)[1] if "REGISTER" in task["name"]]
    group_count = len(list(directory.glob("results/sub-*/groups/*")))
    seconds, peak_gb = sum(map(compute_cpu_seconds, batches)), max(float(task["peak_rss"]) for task in batches) / 1e9
    print(f"{group_count} triplets: {seconds / group_count:.2f} CPU s and {compute_group_mb(directory):.1f} MB each")
    print(f"Peak of a batch: {peak_gb:.1f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=("subject", "triplets"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--pipeline", type=Path, default=BENCHMARKS_DIRECTORY.parent, help="a clone of any release")
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = str(arguments.pipeline.resolve())
    with TemporaryDirectory() as name:
        if arguments.benchmark == "subject":
            measure_subject(Path(name), arguments.repeats)
        else:
            measure_triplets(Path(name))


if __name__ == "__main__":
    main()
