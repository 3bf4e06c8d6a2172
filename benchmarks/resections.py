"""Landmark error of the solver and of tuned greedy on simulated resections.

    python benchmarks/resections.py $REGPIPE_SHARED/data/glioma/{01476,01481} --out scratch/resections

Cases are simulated from the brains in these directories, unless --out exists. "Near" landmarks lie within 30 mm of
the cavity. Errors are each case's median or mean, averaged over the cases.
"""

import argparse
import os
from pathlib import Path

import numpy as np

from regpipe.comparison.metrics.landmarks import score_landmarks
from regpipe.core.threads import limit_threads
from regpipe.data.options import Options
from regpipe.io.bratsreg.layout import Case, find_cases
from regpipe.io.bratsreg.sessions import read_case_landmarks
from regpipe.pipeline.bratsreg.run import register_case
from regpipe.pipeline.bratsreg.submission import transform_landmarks
from regpipe.registration.method import Method, load_method
from regpipe.simulation.bratsreg import TRUTH_DIRECTORY, write_resections
from regpipe.simulation.resection import NEAR_LANDMARK_COUNT

ROWS = ["none", "affine", "greedy:flair", "solver:flair", "solver", "greedy:flair:masks", "solver:flair:masks"]
COLUMNS = ["Row", "Median (mm)", "Mean (mm)", "Robustness", "Near mean", "Far mean", "CPU seconds", "Each median"]


def measure_case(case: Case, method: Method | None) -> list[float]:
    baseline, follow_up = read_case_landmarks(case)
    start = sum(os.times()[:4])
    transformed = transform_landmarks(register_case(case, method, Options(screening=False))) if method else follow_up
    seconds = sum(os.times()[:4]) - start
    near, far = (
        {k: p for k, p in baseline.items() if (int(k) <= NEAR_LANDMARK_COUNT) == flag} for flag in (True, False)
    )
    mean_errors = [score_landmarks(points, follow_up, transformed).mean_mm for points in (near, far)]
    return [*score_landmarks(baseline, follow_up, transformed), *mean_errors, seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="*")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cases", type=int, default=6)
    parser.add_argument("--seed", type=int, default=41)
    parser.add_argument("--rows", nargs="+", default=ROWS, help="each is METHOD[:CONTRAST...][:masks]")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    with limit_threads(options.threads):
        if not options.out.exists():
            write_resections(options.out, options.cases, options.seed, options.directories)
        print("|", " | ".join(COLUMNS), "|\n|" + " --- |" * len(COLUMNS))
        for row in options.rows:
            name, *modifiers = row.split(":")
            contrasts = tuple(modifier for modifier in modifiers if modifier != "masks")
            settings = {"contrasts": contrasts, "device": "cpu", "preset": "tuned" if name == "greedy" else None}
            method = None if name == "none" else load_method(Options(methods=(name,), **settings))
            cases = find_cases(options.out, options.out / TRUTH_DIRECTORY if "masks" in modifiers else None)[
                : options.cases
            ]
            values = np.array([measure_case(case, method) for case in cases])
            cells = [row, *(f"{mean:.2f}" for mean in values.mean(axis=0)), " ".join(f"{v:.2f}" for v in values[:, 0])]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
