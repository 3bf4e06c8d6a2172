"""The input files that the documented commands refer to."""

import numpy as np

from regpipe.core.resampling import resample_volume
from regpipe.io import icbm
from regpipe.io.images.nifti import write_image
from regpipe.io.landmarks import write_landmarks
from regpipe.io.tables import write_table
from regpipe.simulation.subject import SimulatedSubject

_VOXEL_MM = 3
_SESSIONS = {"A": ("pre", 0), "B": ("m06", 180), "C": ("m12", 360)}


def write_inputs(directory):
    """Write one simulated subject, as individual files and as a cohort."""
    subject, rows = SimulatedSubject(np.random.default_rng(0), last_day=360), []
    for letter, (session, day) in _SESSIONS.items():
        scan = subject.simulate_session(day)
        volumes = {letter: scan.image, letter.lower(): scan.tumor_mask}
        for stem, volume in volumes.items():
            write_image(directory / f"{stem}.nii.gz", resample_volume(volume, volume.grid.with_spacing(_VOXEL_MM)))
        if session == "pre":
            write_landmarks(directory / "points.csv", scan.landmarks)
        rows.append(["001", session, day, *(f"{stem}.nii.gz" for stem in volumes)])
    write_table(directory / "scans.csv", ("subject", "session", "date", "flair", "tumor_mask"), rows)
    write_table(directory / "surgeries.csv", ("subject", "date"), [("001", -100)])
    write_image(directory / "atlas.nii.gz", icbm.load_brain_mask())


def write_earlier_runs(directory):
    """Write two runs for `regpipe compare`, with the metrics in results/."""
    metrics = (directory / "results/metrics.csv").read_text()
    for run, method in {"first_run": "solver", "second_run": "ants"}.items():
        (directory / run).mkdir()
        (directory / run / "metrics.csv").write_text(metrics.replace("solver", method))
