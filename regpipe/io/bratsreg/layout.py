"""BraTS-Reg's directories and file names. A session's files share a stem, such as BraTSReg_001_01_0106."""

import re
from dataclasses import dataclass
from pathlib import Path

from regpipe.core.affine import build_affine
from regpipe.core.grid import build_header_grid
from regpipe.data.contrasts import CONTRASTS
from regpipe.errors import InputError

CHALLENGE_GRID = build_header_grid((240, 240, 155), build_affine((-1, -1, 1), (0, 239, 0)))
"""The challenge's grid, for simulated cases. Input files are read with their own headers."""
TUMOR_SUFFIX = "tumor"
_CASE_PATTERN = re.compile(r"BraTSReg_\d+")
_SESSION_NAMES = {"00": "baseline", "01": "follow-up"}


def format_case_name(number: int) -> str:
    return f"BraTSReg_{number:03}"


def format_session_stems(case_name: str, interval_days: int) -> tuple[str, str]:
    return f"{case_name}_00_0000", f"{case_name}_01_{interval_days:04}"


def get_image_path(stem: Path, suffix: str) -> Path:
    return stem.with_name(f"{stem.name}_{suffix}.nii.gz")


def get_landmarks_path(stem: Path) -> Path:
    return stem.with_name(f"{stem.name}_landmarks.csv")


@dataclass(frozen=True)
class Case:
    """One subject of the challenge. `mask_directory` has a tumor mask for each session, if the user supplies them."""

    directory: Path
    mask_directory: Path | None = None

    @property
    def name(self) -> str:
        return self.directory.name

    def find_stems(self) -> list[Path]:
        """The stems of the baseline and the follow-up. There must be one of each, with all four contrasts."""
        stems = list(map(self._find_stem, _SESSION_NAMES))
        image_paths = (get_image_path(stem, contrast) for stem in stems for contrast in CONTRASTS)
        if errors := [f"{path}: no such file" for path in image_paths if not path.is_file()]:
            raise InputError("\n".join(errors))
        return stems

    def get_mask_path(self, stem: Path) -> Path | None:
        return self.mask_directory and get_image_path(self.mask_directory / stem.name, TUMOR_SUFFIX)

    def _find_stem(self, session_code: str) -> Path:
        prefix, session_name = f"{self.name}_{session_code}", _SESSION_NAMES[session_code]
        pattern = re.compile(rf"{prefix}_\d+(?=_)")
        stems = sorted({match[0] for path in self.directory.iterdir() if (match := pattern.match(path.name))})
        if not stems:
            raise InputError(f"{self.directory}: has no {session_name} files, such as {prefix}_0000_flair.nii.gz")
        if len(stems) > 1:
            raise InputError(f"{self.directory}: has more than one {session_name}: {', '.join(stems)}")
        return self.directory / stems[0]


def find_cases(directory: Path, mask_directory: Path | None = None) -> list[Case]:
    """The cases in `directory`, which may itself be a case. No file is opened."""
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    children = sorted(path for path in directory.iterdir() if path.is_dir() and _CASE_PATTERN.fullmatch(path.name))
    if not children and not _CASE_PATTERN.fullmatch(directory.absolute().name):
        raise InputError(f"{directory}: contains no case directories, such as {format_case_name(1)}")
    return [Case(path, mask_directory) for path in children or [directory.absolute()]]
