"""The cohort's study/ directory: GROWTH stores each subject's part, and COLLECT combines them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from regpipe.growth.study.cohort_maps import build_subject_maps, combine_subject_maps
from regpipe.growth.study.tables import TABLE_COLUMNS
from regpipe.io.images.nifti import write_image
from regpipe.io.outputs import write_atomically
from regpipe.io.tables import write_table
from regpipe.pipeline.tasks.work_directory import INTERMEDIATE, RESULTS, read_upstream_outputs, write_task_output
from regpipe.report.section import Section

_MAPS_NAME = "study_maps.npz"


def save_subject_study(tables: Mapping[str, list[list[str]]], sections: Sequence[Section]) -> None:
    """The rows of `tables` start with the subject and the interval. `sections` are the intervals.

    Each interval contributes its growth up to the last session whose maps no flag invalidates.
    """
    write_task_output("study", dict(tables))
    growths = [
        growth
        for section in sections
        if section.registration.is_in_icbm
        for growth in [growth for growth in section.growths if growth.has_masks and growth.model and growth.days][-1:]
    ]
    if growths:
        with write_atomically(INTERMEDIATE / _MAPS_NAME) as temporary_path:
            np.savez(temporary_path, allow_pickle=False, **build_subject_maps(growths))


def write_cohort_study() -> None:
    """Write each table that has rows, and the maps if any subject contributes."""
    subjects, directory = list(read_upstream_outputs("study", dict[str, list[list[str]]])), RESULTS / "study"
    for name, columns in TABLE_COLUMNS.items():
        if rows := [row for tables, _ in subjects for row in tables.get(name, ())]:
            write_table(directory / f"{name}.csv", ("subject", "interval", *columns), rows)
    if paths := [path for _, intermediate in subjects if (path := intermediate / _MAPS_NAME).exists()]:
        for name, volume in combine_subject_maps(map(_load_arrays, paths)).items():
            write_image(directory / f"{name}.nii.gz", volume)


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as arrays:
        return dict(arrays)
