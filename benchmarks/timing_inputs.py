"""Write one input of timing.py into an existing directory.

python benchmarks/timing_inputs.py NAME DIRECTORY
"""

import json
import random
import sys
from collections import defaultdict
from contextlib import chdir
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from case_files import DATA_DIRECTORY, KINDS, get_image_path
from make_cases import CaseSpec, find_anatomy_paths, write_case
from scale import write_placeholder_cohort

from regpipe import __version__
from regpipe.core.filters import smooth_volume
from regpipe.core.resampling import resample_volume
from regpipe.core.threads import limit_threads
from regpipe.data.grouping.groups import build_groups
from regpipe.data.grouping.rules import GroupingRules
from regpipe.io.icbm import get_cropped_grid
from regpipe.io.images.nifti import write_image
from regpipe.io.images.reader import read_image
from regpipe.io.samplesheet import read_cohort
from regpipe.io.tables import write_table
from regpipe.pipeline.tasks.columns import COHORT_METRIC_COLUMNS
from regpipe.pipeline.tasks.outputs import BatchOutput
from regpipe.pipeline.tasks.work_directory import INTERMEDIATE, write_task_output
from regpipe.simulation.subject import SimulatedSubject

SEED = 47
SUBJECT_COUNT = 600
METHODS = ("solver", "greedy", "affine")
GROUP_METRICS = [
    *(("dice", label) for label in ("brain", "tumor", "CSF", "GM", "WM")),
    *((name, "") for name in ("ssim", "centrality_mm", "folding_percent", "jacobian_sd", "stsr", "seconds")),
]
MEAN_VOLUMES_ML = {"brain_ml": 1400, "tumor_ml": 50}


def write_triplet(directory: Path) -> None:
    spec = CaseSpec("01479", SEED)
    write_case(*find_anatomy_paths(DATA_DIRECTORY / "glioma", spec.anatomy), spec, directory)


def write_resampled_triplet(spacing_mm: tuple[float, float, float], directory: Path) -> None:
    """The triplet at another spacing. Added noise keeps the files as hard to compress as real ones."""
    rng = np.random.default_rng(SEED)
    for index in range(3):
        flair, brain, tumor = (read_image(get_image_path(directory.parent / "triplet", index, kind)) for kind in KINDS)
        grid = flair.grid.with_spacing(spacing_mm)
        brain_mask, tumor_mask = (resample_volume(mask.with_data(mask.data > 0), grid) for mask in (brain, tumor))
        image = resample_volume(smooth_volume(flair, np.array(spacing_mm) / 3), grid).data
        image += 0.02 * flair.data[brain.data > 0].mean() * rng.standard_normal(grid.shape, np.float32)
        scan = brain_mask.with_data((image * brain_mask.data).astype(np.int16))
        for kind, volume in zip(KINDS, (scan, brain_mask, tumor_mask), strict=True):
            write_image(get_image_path(directory, index, kind), volume)


def write_long_series(directory: Path) -> None:
    """Thirty sessions of a simulated subject, on one 1 mm grid."""
    days, grid = range(0, 30 * 20, 20), get_cropped_grid()
    subject = SimulatedSubject(np.random.default_rng(SEED), days[-1])
    for index, day in enumerate(days):
        session = subject.simulate_session(day)
        flair = resample_volume(session.image.with_data(session.image.data.astype(np.float32)), grid)
        write_image(get_image_path(directory, index, "flair"), flair.with_data(flair.data.astype(np.int16)))
        for kind, mask in (("brain", session.brain_mask), ("tumor", session.tumor_mask)):
            write_image(get_image_path(directory, index, kind), resample_volume(mask, grid))


def write_cohort_inputs(directory: Path) -> None:
    """The tables of a large cohort, and in batches/N/ the outputs of its REGISTER tasks, with random metrics."""
    write_placeholder_cohort(directory, SUBJECT_COUNT)
    rng, batches = random.Random(SEED), defaultdict(list)
    subjects, _ = read_cohort(directory / "scans.csv", directory / "surgeries.csv")
    for group, method in product(build_groups(subjects, GroupingRules()).groups, METHODS):
        batches[group.subject, method].append(group)
    for number, ((subject, method), groups) in enumerate(batches.items(), 1):
        rows = []
        for group in groups:
            key = [subject, group.name, method]
            rows += [[*key, "", *metric, "", f"{rng.uniform(0.5, 1):.6g}"] for metric in GROUP_METRICS]
            for (scan_number, session), (name, mean_ml) in product(
                enumerate(group.sessions, 1), MEAN_VOLUMES_ML.items()
            ):
                rows.append([*key, session, name, "", scan_number, f"{rng.gauss(mean_ml, 10):.6g}"])
        (work_directory := directory / "batches" / str(number)).mkdir(parents=True)
        with chdir(work_directory):
            write_table(INTERMEDIATE / "metrics.csv", COHORT_METRIC_COLUMNS, rows)
            write_task_output("batch", BatchOutput(method, {group.name: {"device": "cpu"} for group in groups}))


def print_jobs(directory: Path) -> None:
    """The jobs that Nextflow would pass to that cohort's tasks, by task."""
    tables = {"input": str(directory / "scans.csv"), "surgeries": str(directory / "surgeries.csv")}
    plan_job = {
        "options": tables | {"methods": ",".join(METHODS), "tissue": "none"},
        "real_paths": {str(path): str(path) for path in directory.iterdir()},
        "outdir": "results",
        "corrections": [],
        "on_gpu_nodes": False,
        "in_containers": True,
    }
    jobs = {"plan": plan_job, "collect": {"failures": [], "versions": {}}, "report": {}}
    print(json.dumps({task: job | {"version": __version__} for task, job in jobs.items()}))


COMMANDS = {
    "triplet": write_triplet,
    "fine": partial(write_resampled_triplet, (0.5, 0.5, 0.5)),
    "thick": partial(write_resampled_triplet, (6, 0.9, 0.9)),
    "thirty": write_long_series,
    "cohort": write_cohort_inputs,
    "jobs": print_jobs,
}

if __name__ == "__main__":
    with limit_threads(None):
        COMMANDS[sys.argv[1]](Path(sys.argv[2]))
