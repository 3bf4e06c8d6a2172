"""Error, folding, time and memory of every method, on a series whose true correspondences are known.

    python benchmarks/methods.py cases/moderate --methods greedy ants --presets tuned --table methods.csv
    python benchmarks/methods.py flair.nii.gz seg.nii.gz --plot methods.png

The series is a directory from make_cases.py, or is simulated in the same way from a skull-stripped 1 mm scan and its
tumor labels, such as any BraTS case's. Needs Linux.
"""

import argparse
import csv
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
from case_files import REGPIPE, build_register_arguments
from make_cases import CaseSpec, write_case
from score_case import ItkField, compute_landmark_error, list_result_paths, read_landmarks

from regpipe.core.threads import limit_threads
from regpipe.data.methods import BASELINES, DEFAULT_PRESET, PRESETS
from regpipe.errors import InputError
from regpipe.io.tables import write_table

METHOD_NAMES = ("affine", "solver", "groupnet", *BASELINES)  # those that need no training
COLUMN_TITLES = {
    "case": None,
    "threads": None,
    "method": "Method",
    "preset": "Preset",
    "near_mm": "Near (mm)",
    "far_mm": "Far (mm)",
    "folded_voxels": "Folded voxels",
    "round_trip_mm": "Round trip (mm)",
    "cpu_s": "CPU s",
    "wall_s": "Wall s",
    "peak_gb": "Peak GB",
}
type Row = dict[str, str]


def score_result(case_directory: Path, metadata_path: Path) -> Row:
    """Landmarks go through the saved `from_mean` and `to_mean`. Folded voxels are those of the saved Jacobians."""
    to_mean, from_mean = (
        [ItkField(path).transform_points for path in list_result_paths(metadata_path, key)]
        for key in ("to_mean", "from_mean")
    )
    row, round_trip_errors = {}, []
    for region, landmarks in read_landmarks(case_directory).items():
        row[f"{region}_mm"] = f"{compute_landmark_error(landmarks, from_mean, to_mean):.2f}"
        for forward, inverse, points in zip(to_mean, from_mean, landmarks, strict=True):
            round_trip_errors.append(forward(inverse(points)) - points)
    jacobians, brain_masks = (
        (np.asarray(nib.load(path).dataobj) for path in list_result_paths(metadata_path, key))
        for key in ("jacobian", "warped_brain")
    )
    folded_counts = (np.sum(jacobian[mask > 0] <= 0) for jacobian, mask in zip(jacobians, brain_masks, strict=True))
    round_trip_mm = np.linalg.norm(np.vstack(round_trip_errors), axis=1).mean()
    return row | {"folded_voxels": str(sum(folded_counts)), "round_trip_mm": f"{round_trip_mm:.3f}"}


def get_resident_bytes(pid: int) -> int:
    """The current resident memory of a process and its children."""
    page_count = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # the process has exited
            fields = path.read_text(errors="replace").rpartition(")")[2].split()
            page_count += int(fields[21]) if str(pid) in (path.parent.name, fields[1]) else 0
    return page_count * os.sysconf("SC_PAGE_SIZE")


def measure_command(command: list[str | Path]) -> Row:
    """`ru_maxrss` is the peak of the largest single process, so the sum over processes is sampled too."""
    start, peak_bytes = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process, ThreadPoolExecutor(1) as executor:
        exit_future = executor.submit(os.wait4, process.pid, 0)
        while not wait([exit_future], timeout=0.25).done:
            peak_bytes = max(peak_bytes, get_resident_bytes(process.pid))
    _, status, usage = exit_future.result()
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), "regpipe register")
    return {
        "cpu_s": f"{usage.ru_utime + usage.ru_stime:.1f}",
        "wall_s": f"{time.perf_counter() - start:.1f}",
        "peak_gb": f"{max(peak_bytes, 1024 * usage.ru_maxrss) / 1e9:.1f}",
    }


def measure_method(case_directory: Path, method: str, preset: str, thread_count: int) -> Row:
    command = [REGPIPE, "register", *build_register_arguments(case_directory), "--no-report", "--device", "cpu"]
    command += ["--method", method, *(["--preset", preset] if preset else []), "--threads", str(thread_count)]
    with TemporaryDirectory() as output_directory:
        cost = measure_command([*command, "--out", output_directory])
        scores = score_result(case_directory, Path(output_directory, "result.json"))
    return {"method": method, "preset": preset, **scores, **cost}


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def print_table(rows: list[Row]) -> None:
    titles = {name: title for name, title in COLUMN_TITLES.items() if title}
    for row in (titles, dict.fromkeys(titles, "---"), *rows):
        print("|", " | ".join(row[name] for name in titles), "|")


def plot_rows(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.2 + 0.28 * len(rows)), layout="constrained")
    rows = sorted(rows, key=lambda row: -float(row["near_mm"]))
    names = [f"{row['method']} {row['preset']}".strip() for row in rows]
    colors = ["#9aa5b1" if row["preset"] or row["method"] == "affine" else "#0072b2" for row in rows]
    titles = {"near_mm": "Error near the tumor (mm)", "far_mm": "Error far from it (mm)", "cpu_s": "CPU seconds"}
    for axes, (column, title) in zip(figure.subplots(1, 3, sharey=True), titles.items(), strict=True):
        bars = axes.barh(names, [float(row[column]) for row in rows], color=colors)
        axes.bar_label(bars, [row[column] for row in rows], padding=3, fontsize=9)
        axes.set_title(title, fontsize=10, loc="left")
        axes.set_xticks([])
        axes.margins(x=0.2, y=0.01)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
    figure.savefig(path, dpi=130)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scan", type=Path, help="a skull-stripped FLAIR, or a case's directory")
    parser.add_argument("segmentation", type=Path, nargs="?", help="the FLAIR's tumor labels")
    parser.add_argument("--methods", nargs="*", choices=METHOD_NAMES, default=METHOD_NAMES)
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=[DEFAULT_PRESET])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0, help="of the simulation")
    parser.add_argument("--table", type=Path, help="a CSV file that accumulates the rows of several runs")
    parser.add_argument("--plot", type=Path, help="an image file for a bar chart of the rows")
    arguments = parser.parse_args()
    if not arguments.segmentation and not (arguments.scan / "landmarks.csv").is_file():
        parser.error(f"{arguments.scan}: is not a directory with landmarks.csv, and no segmentation was given")
    return arguments


def compare_methods(arguments: argparse.Namespace, work_directory: Path) -> list[str]:
    """Print the table and save the plot. Returns an error message for each method that failed."""
    name = arguments.scan.resolve().name + (f", seed {arguments.seed}" if arguments.segmentation else "")
    conditions = {"case": name, "threads": str(arguments.threads)}
    saved_rows = read_rows(arguments.table) if arguments.table and arguments.table.exists() else []
    if any(not conditions.items() <= row.items() for row in saved_rows):
        raise InputError(f"{arguments.table}: has rows of another case or number of threads")
    case_directory = work_directory if arguments.segmentation else arguments.scan
    if arguments.segmentation:
        write_case(arguments.scan, arguments.segmentation, CaseSpec(seed=arguments.seed), case_directory)
    if arguments.methods:
        measure_method(case_directory, "solver", "", arguments.threads)  # a warm-up, which compiles the kernels

    rows, failures = {(row["method"], row["preset"]): row for row in saved_rows}, []
    for method in arguments.methods:
        for preset in arguments.presets if method in BASELINES else [""]:
            try:
                rows[method, preset] = conditions | measure_method(case_directory, method, preset, arguments.threads)
            except subprocess.CalledProcessError as error:
                failures.append(f"No row for {method} {preset}: {error}")
            if arguments.table:
                cells = ([row[column] for column in COLUMN_TITLES] for row in rows.values())
                write_table(arguments.table, list(COLUMN_TITLES), cells)
    sorted_rows = [rows[key] for key in product(METHOD_NAMES, ("", *PRESETS)) if key in rows]
    print_table(sorted_rows)
    if arguments.plot and sorted_rows:
        plot_rows(sorted_rows, arguments.plot)
    return failures


def main() -> None:
    arguments = parse_arguments()
    try:
        with TemporaryDirectory() as work_directory, limit_threads(arguments.threads):
            failures = compare_methods(arguments, Path(work_directory))
    except InputError as error:
        failures = [str(error)]
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
