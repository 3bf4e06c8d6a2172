"""Error, time, memory and disk usage of `regpipe register` on benchmark cases, and greedy's time in the same run.

    python benchmarks/make_cases.py DATA_DIR cases
    python benchmarks/accuracy.py cases/mild cases/moderate cases/severe

Options after `--` go to `regpipe register`.
"""

import argparse
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from case_files import REGPIPE, build_register_arguments, split_command_line
from processes import measure_process, run_benchmark_script

BEST_PEER_MM = {"mild": (0.48, 0.33), "moderate": (0.53, 0.39), "severe": (0.82, 0.43)}
"""The lowest near and far errors recorded for tuned greedy, NiftyReg, ANTs, Elastix and FireANTs, run on their own."""


def measure_case(
    case_directory: Path, arguments: argparse.Namespace, register_options: list[str], work_directory: Path
) -> dict[str, float]:
    output_directory, kernel_cache = work_directory / case_directory.name, work_directory / "kernels"
    command = ["env", f"NUMBA_CACHE_DIR={kernel_cache}", REGPIPE, "register", "--no-report"]
    command += build_register_arguments(case_directory, arguments.tumor_masks)
    command += ["--threads", arguments.threads, "--out", output_directory, *register_options]
    if not kernel_cache.exists():
        print(f"First run, compiling the kernels: {measure_process(*command)[0].seconds:.1f} s\n")
    costs = [measure_process(*command)[0] for _ in range(arguments.repeats)]

    row = run_benchmark_script("score_case.py", case_directory, output_directory / "result.json")
    if peer_errors := BEST_PEER_MM.get(case_directory.name):
        row |= {"near / best peer": row["near_mm"] / peer_errors[0], "far / best peer": row["far_mm"] / peer_errors[1]}
    row["seconds"] = statistics.median(cost.seconds for cost in costs)
    row["GB"] = max(cost.peak_gb for cost in costs)
    row["MB written"] = sum(path.stat().st_size for path in output_directory.iterdir()) / 1e6
    if arguments.greedy:
        seconds = run_benchmark_script("greedy_reference.py", case_directory, "--threads", arguments.threads)["seconds"]
        row |= {"greedy seconds": seconds, "times faster": seconds / row["seconds"]}
    return row


def main() -> None:
    script_arguments, register_options = split_command_line()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3, help="the median time is reported")
    parser.add_argument("--greedy", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--tumor-masks", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args(script_arguments)
    with TemporaryDirectory() as work_directory:
        rows = [measure_case(case, arguments, register_options, Path(work_directory)) for case in arguments.cases]
    print("| |", *(f"{case.name} |" for case in arguments.cases), "mean |")
    print("| --- " * (len(rows) + 2) + "|")
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name, float("nan")) for row in rows]
        print(f"| {name} |", *(f"{value:.3g} |" for value in (*values, statistics.mean(values))))


if __name__ == "__main__":
    main()
