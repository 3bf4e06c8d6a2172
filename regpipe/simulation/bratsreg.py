"""Simulated resections on disk, in BraTS-Reg's layout."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from regpipe.core.progress import report_progress
from regpipe.core.volume import Volume
from regpipe.io.bratsreg import layout
from regpipe.io.images.nifti import to_nifti, write_nifti
from regpipe.io.landmarks import write_landmarks
from regpipe.simulation.anatomy import read_anatomy, simulate_template_anatomy
from regpipe.simulation.resection import simulate_resection

TRUTH_DIRECTORY = "truth"
"""The directory of the tumor masks, which BraTS-Reg does not have."""


def write_resections(
    directory: Path, case_count: int, seed: int, sources: Sequence[Path] = (), voxel_mm: float = 1
) -> None:
    """Cases cycle through the BraTS cases in `sources`. Without any, each is the template with a new tumor."""
    anatomies = [read_anatomy(source, voxel_mm) for source in sources]
    for index in range(case_count):
        report_progress("Simulating resections", index, case_count)
        rng, name = np.random.default_rng([seed, index]), layout.format_case_name(index + 1)
        anatomy = anatomies[index % len(anatomies)] if anatomies else simulate_template_anatomy(rng, voxel_mm)
        pair = simulate_resection(anatomy, layout.CHALLENGE_GRID, rng)
        for stem, session in zip(layout.format_session_stems(name, int(rng.integers(60, 700))), pair, strict=True):
            assert session.tumor_mask
            assert session.landmarks
            for contrast, image in session.images.items():
                _write_sform_only(layout.get_image_path(directory / name / stem, contrast), image)
            _write_sform_only(
                layout.get_image_path(directory / TRUTH_DIRECTORY / stem, layout.TUMOR_SUFFIX), session.tumor_mask
            )
            write_landmarks(layout.get_landmarks_path(directory / name / stem), session.landmarks)


def _write_sform_only(path: Path, volume: Volume) -> None:
    image = to_nifti(volume.data, volume.grid)
    image.set_qform(None, 0)
    write_nifti(path, image)
