"""A simulated cohort on disk, with the pipeline's input tables."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import chain
from pathlib import Path

import numpy as np

from regpipe.core.threads import parallel_map
from regpipe.io.images.nifti import write_image
from regpipe.io.landmarks import write_landmarks
from regpipe.io.tables import write_table
from regpipe.simulation.subject import SimulatedSubject

_FIRST_DATE = date(2020, 1, 15)
_IMAGE_COLUMNS = ("flair", "brain_mask", "tumor_mask")


@dataclass(frozen=True)
class Schedule:
    scan_days: tuple[int, ...]
    surgery_day: int | None = None


# Subjects cycle through these. The second has a single scan before surgery, and one too soon after it.
_SCHEDULES = (Schedule((0, 120, 260, 400)), Schedule((0, 40, 130, 280, 420), 10), Schedule((0, 150, 330)))


def write_cohort(directory: Path, subject_count: int, seed: int) -> None:
    """Write each session's files, surgeries.csv, and last of all scans.csv."""
    schedules = {f"{index + 1:03}": _SCHEDULES[index % len(_SCHEDULES)] for index in range(subject_count)}
    write_subjects(directory, schedules, seed)


def write_subjects(directory: Path, schedules: Mapping[str, Schedule], seed: int) -> None:
    """`write_cohort` for any `schedules`, by subject labels that are numbers."""
    rows = parallel_map(lambda label: list(_write_subject(directory, label, schedules[label], seed)), schedules)
    surgeries = [(label, _get_date(s.surgery_day)) for label, s in schedules.items() if s.surgery_day is not None]
    write_table(directory / "surgeries.csv", ("subject", "date"), surgeries)
    write_table(directory / "scans.csv", ("subject", "session", "date", *_IMAGE_COLUMNS, "landmarks"), chain(*rows))


def _write_subject(directory: Path, label: str, schedule: Schedule, seed: int) -> Iterator[list[object]]:
    """Yield the samplesheet's row for each session written."""
    subject = SimulatedSubject(np.random.default_rng([seed, int(label)]), schedule.scan_days[-1], schedule.surgery_day)
    for number, day in enumerate(schedule.scan_days, start=1):
        name, session = f"v{number}", subject.simulate_session(day)
        paths = [f"{label}/{name}/{column}.nii.gz" for column in _IMAGE_COLUMNS]
        for path, volume in zip(paths, (session.image, *session.masks.values()), strict=True):
            write_image(directory / path, volume)
        landmarks = f"{label}/{name}/landmarks.csv"
        write_landmarks(directory / landmarks, session.landmarks or {})
        yield [label, name, _get_date(day), *paths, landmarks]


def _get_date(day: int) -> date:
    return _FIRST_DATE + timedelta(day)
