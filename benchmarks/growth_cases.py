"""Series with known growth."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path

import case_model
import numpy as np
from growth_anatomy import (
    ANATOMIES,
    CONTROL_GRID,
    GRID,
    MIDLINE_INDEX,
    SHARED,
    Anatomy,
    draw_smooth_noise,
    load_anatomy,
)
from growth_physics import PHYSICS
from scipy.spatial.transform import Rotation

from regpipe.core.affine import apply_affine, build_anchored_affine
from regpipe.core.displacement import Deformation, DisplacementField
from regpipe.core.filters import smooth_volume, upsample_volume
from regpipe.core.kernels.backend import get_numpy_backend
from regpipe.core.resampling import warp_volume
from regpipe.core.velocity import VelocityFields
from regpipe.core.volume import Volume
from regpipe.data.options import Options
from regpipe.data.session import Session
from regpipe.io.session import read_session
from regpipe.preprocessing.alignment import align_sessions
from regpipe.preprocessing.normalization import normalize_session

NULL_GROUP = "real, no tumor"

_NULL_SITES = {"deep": (22, -5, 25), "surface": (-52, -20, 30), "frontal": (25, 45, 15), "parietal": (-28, -55, 30)}
_MIDLINE_AREA_MM2 = 100


@dataclass(frozen=True)
class Case:
    """`truth` is from the first session to the last, under the names that `Growth` uses. `group` is a table's row."""

    group: str
    name: str
    sessions: list[Session]
    truth: dict[str, float]


def generate_simulated_cases(split: str, repeat_count: int, seed: int) -> Iterator[Case]:
    """`repeat_count` pairs for each physics and each anatomy of `split`."""
    for anatomy_index, (subject, radius_mm) in enumerate(ANATOMIES[split]):
        anatomy = load_anatomy(subject, radius_mm)
        boundary = (anatomy.tumor_distance_mm[case_model.VELOCITY_GRID] - 1) ** 2 < 1
        for physics_index, (physics, compute_velocity) in enumerate(PHYSICS.items()):
            velocity = compute_velocity(anatomy)
            velocity /= np.percentile(np.linalg.norm(velocity[:, boundary], axis=0), 95) or 1
            for repeat in range(repeat_count):
                rng = np.random.default_rng([seed, int(subject), anatomy_index, physics_index, repeat])
                sessions, truth = simulate_pair(anatomy, velocity * np.float32(rng.uniform(4, 12)), rng)
                yield Case(physics, f"{anatomy.name} #{repeat}", sessions, truth)


def simulate_pair(
    anatomy: Anatomy, velocity: np.ndarray, rng: np.random.Generator
) -> tuple[list[Session], dict[str, float]]:
    """Two sessions as make_cases.py simulates them, but with head tilt and motion, and with noisy brain masks."""
    drift = rng.uniform(0.1, 0.6) * np.stack([draw_smooth_noise(rng, 12, CONTROL_GRID) for _ in range(3)])
    (deformation,) = VelocityFields((velocity + drift)[None] / 2, CONTROL_GRID, get_numpy_backend()).to_deformations()
    arrival_mm = anatomy.tumor_distance_mm * np.exp(0.45 * draw_smooth_noise(rng, 8))
    infiltrated = (arrival_mm <= rng.uniform(0, 7)) & anatomy.brain & ~anatomy.csf
    tilt, center = rng.uniform(-10, 10, 3), GRID.get_corners().mean(axis=1)

    def simulate_session(lesion: np.ndarray, is_deformed: bool, slice_mm: int) -> Session:
        rotation = Rotation.from_rotvec(tilt + rng.uniform(-3, 3, 3), degrees=True).as_matrix()
        to_head = build_anchored_affine(rotation, center, center + rng.uniform(-2, 2, 3))
        field = DisplacementField.from_affine(to_head, GRID)
        if is_deformed:
            field = DisplacementField.from_function(
                lambda points: deformation.inverse(apply_affine(to_head, points)), GRID.with_spacing(2)
            )
        ideal, brain, tumor = (
            warp_volume(Volume(data, GRID), field, GRID)
            for data in (anatomy.paint_lesion(lesion), anatomy.brain, lesion)
        )
        inside = smooth_volume(brain, 1.5).data > rng.uniform(0.4, 0.6) + 0.1 * draw_smooth_noise(rng, 10).clip(-3, 3)
        outlined = smooth_volume(tumor, 2).data > (0.55 + 0.12 * draw_smooth_noise(rng, 6)).clip(0.2, 0.9)
        acquired = case_model.simulate_acquisition(ideal.data, slice_mm, rng, draw_smooth_noise) * inside
        return Session(anatomy.name, *(Volume(data, GRID) for data in (acquired, inside, outlined & inside)))

    slices = rng.permutation([1, 1, 4])
    sessions = [simulate_session(anatomy.tumor, False, slices[0]), simulate_session(infiltrated, True, slices[1])]
    return sessions, _compute_truth(anatomy, deformation, infiltrated)


def _compute_truth(anatomy: Anatomy, deformation: Deformation, infiltrated: np.ndarray) -> dict[str, float]:
    later_ml = upsample_volume(deformation.forward.compute_jacobian(), GRID).data * GRID.voxel_ml
    on_midline = (anatomy.depth_mm[MIDLINE_INDEX] > 10) & ~infiltrated[MIDLINE_INDEX]
    midline = np.insert(np.argwhere(on_midline), 0, MIDLINE_INDEX, axis=1).T
    lateral_mm = np.sort((deformation.forward(midline) - midline)[0])
    extremes_mm = lateral_mm[:_MIDLINE_AREA_MM2].mean(), lateral_mm[-_MIDLINE_AREA_MM2:].mean()
    truth = {
        "expansion_ml": (later_ml[anatomy.tumor] - GRID.voxel_ml).sum(),
        "net_infiltration_ml": later_ml[infiltrated & ~anatomy.tumor].sum(),
        "midline_shift_mm": max(extremes_mm, key=abs),
        "csf_change_ml": (later_ml[anatomy.csf & (anatomy.depth_mm > 6)] - GRID.voxel_ml).sum(),
    }
    return {name: float(value) for name, value in truth.items()}


def generate_null_cases() -> Iterator[Case]:
    """Two real scans without a tumor, and a mask of 25 mm radius around one ICBM point in both."""
    for subject, (site, point) in product(("patient01", "patient12"), _NULL_SITES.items()):
        masked = []
        for session, affine in _read_aligned_sessions(subject):
            points = session.image.grid.transform(np.linalg.inv(affine)).get_points(np.float32)
            ball = session.brain_mask.data & (np.linalg.norm(points - np.reshape(point, (3, 1, 1, 1)), axis=0) < 25)
            masked.append(replace(session, tumor_mask=session.brain_mask.with_data(ball)))
        figures = ("expansion_ml", "net_infiltration_ml", "midline_shift_mm", "csf_change_ml")
        yield Case(NULL_GROUP, f"{subject} {site}", masked, dict.fromkeys(figures, 0.0))


@cache
def _read_aligned_sessions(subject: str) -> list[tuple[Session, np.ndarray]]:
    files = sorted((SHARED / "data" / "longitudinal" / subject).glob("study?_FLAIR.nii.gz"))
    sessions = [normalize_session(read_session({"flair": file})) for file in files]
    return list(zip(sessions, align_sessions(sessions, Options(screening=False))[1].affines, strict=True))


def read_case(directory: Path) -> Case:
    """A case from make_cases.py."""
    first, *_, last = volumes = json.loads((directory / "truth.json").read_text())["visits"]
    files = ([directory / f"t{n}_{kind}.nii.gz" for kind in ("flair", "brain", "tumor")] for n in range(len(volumes)))
    sessions = [read_session(dict(zip(("flair", "brain_mask", "tumor_mask"), paths, strict=True))) for paths in files]
    expansion_ml, change_ml = (last[key] - first[key] for key in ("carried_tumor_ml", "lesion_ml"))
    truth = {"expansion_ml": expansion_ml, "net_infiltration_ml": change_ml - expansion_ml}
    return Case("make_cases.py", directory.name, sessions, truth)
