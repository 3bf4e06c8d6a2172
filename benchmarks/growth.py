"""The error of the growth figures from the first to the last session, and how often their intervals cover the truth.

    python benchmarks/growth.py
    python benchmarks/growth.py cases/mild cases/moderate cases/severe

With directories from make_cases.py, those are measured. Without, it simulates 1 mm pairs under each biomechanical
model, and measures real scans without growth, which takes about 11 CPU minutes. The estimator's constants were chosen
on `--split design`; the default split has other anatomies and seeds.
"""

import argparse
import sys
import time
from dataclasses import replace
from itertools import chain
from pathlib import Path

import growth_cases as cases
import pandas as pd
from growth_anatomy import ANATOMIES

from regpipe.core.threads import limit_threads
from regpipe.data.methods import DEFAULT_METHOD
from regpipe.data.options import Options
from regpipe.growth.flags import INVALIDATED_FIGURES
from regpipe.growth.measure import FIGURES_WITH_INTERVALS, measure_growth
from regpipe.preprocessing.alignment import align_sessions
from regpipe.registration.group import register_group
from regpipe.registration.method import Method, load_method

_MIN_EXPANSION_ML = 5  # below it, a relative error means nothing


def measure_errors(case: cases.Case, method: Method) -> dict[str, object]:
    start = time.process_time()
    result = register_group(*align_sessions(case.sessions, Options(screening=False)), method)
    registered = time.process_time()
    is_flagged = any(issue.check in INVALIDATED_FIGURES for issue in result.issues)
    growths = measure_growth(replace(result, issues=()))  # a false alarm must not hide a case's error
    for growth in growths:
        growth.model.compute_maps(result.scans[0].grid)
    time_ratio = (time.process_time() - registered) / (registered - start)

    first, last, growth, true_ml = result.scans[0], result.scans[-1], growths[-1], case.truth["expansion_ml"]
    row = {"group": case.group, "case": case.name, "true expansion_ml": true_ml}
    if abs(true_ml) > _MIN_EXPANSION_ML:
        gain_ml = (last.jacobian.data - first.jacobian.data) * first.grid.transform(first.affine).voxel_ml
        row["bias %"] = 100 * (growth.expansion_ml / true_ml - 1)
        row["error %"] = abs(row["bias %"])
        row["Jacobian integral error %"] = 100 * abs(gain_ml[first.warped_tumor.data].sum() / true_ml - 1)
    for name, true_value in case.truth.items():
        row[f"{name} error"] = abs(getattr(growth, name) - true_value)
        if name in FIGURES_WITH_INTERVALS:
            low, high = growth.get_interval(name)
            row |= {f"{name} half-width": (high - low) / 2, f"{name} coverage %": 100 * (low <= true_value <= high)}
    return row | {"flagged %": 100 * (is_flagged or bool(growth.flags)), "CPU time / registration's": time_ratio}


def summarize_errors(rows: pd.DataFrame) -> pd.DataFrame:
    """Means, with one column for each group and one for all simulated series."""
    simulated = rows[rows.group != cases.NULL_GROUP].assign(group="all simulated")
    groups = pd.concat([rows, simulated]).groupby("group", sort=False)
    return groups.mean(numeric_only=True).assign(series=groups.size()).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path, nargs="*")
    parser.add_argument("--method", default=DEFAULT_METHOD)
    parser.add_argument("--split", choices=ANATOMIES, default="held-out")
    parser.add_argument("--repeats", type=int, default=3, help="series per anatomy and model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a CSV file with one row per series")
    options = parser.parse_args()
    method = load_method(Options(methods=(options.method,), device="cpu"))
    simulated = cases.generate_simulated_cases(options.split, options.repeats, options.seed)
    rows = []
    for case in map(cases.read_case, options.cases) if options.cases else chain(cases.generate_null_cases(), simulated):
        print(case.group, case.name, file=sys.stderr)
        rows.append(measure_errors(case, method))
        if options.out:
            pd.DataFrame(rows).to_csv(options.out, index=False)
    print(summarize_errors(pd.DataFrame(rows)).round(2).to_string())


if __name__ == "__main__":
    with limit_threads(1):
        main()
