"""Nextflow's overhead on a cohort ten times the thesis's, with stubs in place of the image processing.

python benchmarks/scale.py    # needs nextflow on PATH
"""

import argparse
import csv
import sys
from collections import Counter
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

from processes import measure_process

from regpipe.io.tables import write_table

# The sessions of ten subjects, and how many precede a surgery: 9.4 sessions and 56 triplets each, as in the thesis.
SESSION_COUNTS = [(12, None), (11, None), (8, None), (9, 3), (9, 4), (9, 4), (9, 4), (9, 3), (9, 4), (9, 3)]
INTERVAL_DAYS = 200


def write_placeholder_cohort(directory: Path, subject_count: int) -> None:
    """Write scans.csv, surgeries.csv and an empty file for each scan."""
    scans, surgeries = [], []
    for subject, (session_count, preoperative_count) in zip(range(subject_count), cycle(SESSION_COUNTS)):
        for session in range(session_count):
            (directory / f"{subject}_{session}.nii").touch()
            scans.append((subject, session, INTERVAL_DAYS * session, f"{subject}_{session}.nii"))
        if preoperative_count:
            surgeries.append((subject, INTERVAL_DAYS * (preoperative_count - 1) + 1))
    write_table(directory / "scans.csv", ("subject", "session", "date", "flair"), scans)
    write_table(directory / "surgeries.csv", ("subject", "date"), surgeries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--patients", type=int, default=610)
    parser.add_argument("--methods", default="solver", help="their tools must be installed")
    parser.add_argument("--heap", default="3g", help="Java's maximum heap size")
    arguments = parser.parse_args()
    command = ["env", f"NXF_OPTS=-Xmx{arguments.heap}", sys.executable, "-m", "regpipe", "run", "-stub"]
    command += ["-ansi-log", "false", "--input", "scans.csv", "--surgeries", "surgeries.csv"]
    with TemporaryDirectory() as name:
        write_placeholder_cohort(directory := Path(name), arguments.patients)
        cost, output = measure_process(*command, "--methods", arguments.methods, directory=directory)
        print(*(line for line in output.splitlines() if "Submitted process" not in line), sep="\n")
        with next(directory.glob("results/pipeline_info/trace_*.txt")).open() as trace:
            tasks = Counter(task["name"].split()[0].split(":")[-1] for task in csv.DictReader(trace, delimiter="\t"))
        result_count = sum(1 for _ in directory.glob("results/sub-*/groups/*/*/result.json"))
    print(f"{tasks.total():,} tasks: {dict(tasks)}\n{result_count:,} results published")
    print(f"{cost.seconds:.0f} s; {cost.cpu_seconds:.0f} CPU s; peak of {cost.peak_gb:.2f} GB")


if __name__ == "__main__":
    main()
