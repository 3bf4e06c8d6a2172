"""Reading a BraTS-Reg case: two skull-stripped sessions, each with its contrasts on one grid."""

from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np

from regpipe.core.affine import apply_affine
from regpipe.core.intensity import compute_foreground_mask
from regpipe.core.threads import parallel_map
from regpipe.data.contrasts import CONTRASTS
from regpipe.data.session import Session
from regpipe.errors import InputError
from regpipe.io.bratsreg.layout import Case, get_image_path, get_landmarks_path
from regpipe.io.landmarks import read_landmarks
from regpipe.io.session import read_session

type Landmarks = dict[str, np.ndarray]
_MAX_BRAIN_ML = 2500


def read_case_landmarks(case: Case) -> tuple[Landmarks | None, Landmarks]:
    """The baseline's landmarks, which a validation case lacks, and the follow-up's, in RAS mm."""
    baseline_path, follow_up_path = map(get_landmarks_path, case.find_stems())
    tables = {follow_up_path: read_landmarks(follow_up_path)}
    if baseline_path.exists():
        tables[baseline_path] = read_landmarks(baseline_path)
    for other_path, path in permutations(tables, 2):
        if missing := [name for name in tables[other_path] if name not in tables[path]]:
            raise InputError(f"{path}: has no row for landmark {', '.join(missing)} of {other_path.name}")
    return tables.get(baseline_path), tables[follow_up_path]


def read_case(case: Case) -> list[Session]:
    """The baseline and the follow-up. The brain mask of each is the foreground of its FLAIR."""
    stems_and_landmarks = zip(case.find_stems(), read_case_landmarks(case), strict=True)
    return parallel_map(lambda pair: _read_case_session(case, *pair), stems_and_landmarks)


def _read_case_session(case: Case, stem: Path, landmarks: Landmarks | None) -> Session:
    paths, mask_path = {contrast: get_image_path(stem, contrast) for contrast in CONTRASTS}, case.get_mask_path(stem)
    session = read_session(paths | ({"tumor_mask": mask_path} if mask_path else {}))
    for contrast, image in session.secondary_images.items():
        if not image.grid.matches(session.image.grid):
            raise InputError(f"{paths[contrast]}: does not lie on the grid of its FLAIR, as BraTS-Reg's images do")
    brain = compute_foreground_mask(session.image)
    if brain.nonzero_ml > _MAX_BRAIN_ML:
        raise InputError(f"{session.name}: its foreground is {brain.nonzero_ml:.0f} ml, so it is not skull-stripped")
    for name, point in (landmarks or {}).items():
        index = apply_affine(brain.grid.inverse, point)
        if (index < -0.5).any() or (index + 0.5 > brain.grid.shape).any():
            raise InputError(
                f"{get_landmarks_path(stem)}: landmark {name} lies outside the image; "
                "X, Y and Z must be LPS millimeters (BraTS-Reg's Y is negative), not voxel indices"
            )
    return replace(session, brain_mask=brain, landmarks=landmarks, coregistered=frozenset(session.secondary_images))
