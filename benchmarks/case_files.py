"""The files of a benchmark case. This imports only the standard library, as a child inherits its parent's peak memory.

t<N>_flair.nii.gz, t<N>_brain.nii.gz, t<N>_tumor.nii.gz: The scan and the masks of session N, from 0.
landmarks.csv: The true position of each landmark in each session (column `visit`), in LPS mm.
truth.json: Each session's slice thickness and true volumes.
t<N>_ventricles.nii.gz, pushed/: Replace the last two in a case from real_cases.py.
"""

import os
import sys
from pathlib import Path

PUSHED_DIRECTORY, PUSHED_POINTS = "pushed", "points.npz"
KINDS = ("flair", "brain", "tumor")
REGPIPE = Path(sys.executable).with_name("regpipe")
DATA_DIRECTORY = Path(os.environ.get("REGPIPE_SHARED", "../shared"), "data")


def get_image_path(case_directory: Path, session_index: int, kind: str) -> Path:
    return case_directory / f"t{session_index}_{kind}.nii.gz"


def list_image_paths(case_directory: Path, kind: str) -> list[Path]:
    """One path per session, in session order."""
    return sorted(case_directory.glob(f"t*_{kind}.nii.gz"), key=lambda path: (len(path.name), path.name))


def split_command_line() -> tuple[list[str], list[str]]:
    """The script's own arguments, and those after `--`, which are for `regpipe register`."""
    separator_index = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    return sys.argv[1:separator_index], sys.argv[separator_index + 1 :]


def build_register_arguments(case_directory: Path, with_tumor_masks: bool = True, step: int = 1) -> list[str | Path]:
    """The inputs of `regpipe register`, for every `step`-th session."""
    scans, brain_masks, tumor_masks = (list_image_paths(case_directory, kind)[::step] for kind in KINDS)
    return [*scans, "--brain-masks", *brain_masks, *(["--tumor-masks", *tumor_masks] if with_tumor_masks else [])]
