"""Error and time of the solver with several contrasts, on series simulated from real four-contrast scans.

    python benchmarks/contrasts.py $REGPIPE_SHARED/data/glioma/{01476,01481}

Each directory holds a BraTS case's flair, t1, t1ce, t2 and seg. The tumor grows as in make_cases.py, and each image of
each session has its own contrast, bias field, noise, slice thickness and slice direction. The secondary contrasts are
misaligned with their FLAIR by a random 0.1 mm along, and 0.1 degrees about, each axis.
"""

import argparse
import time
from itertools import permutations
from pathlib import Path

import case_model
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from regpipe.core.affine import build_anchored_affine
from regpipe.core.displacement import Deformation, DisplacementField
from regpipe.core.filters import smooth_volume
from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import get_numpy_backend
from regpipe.core.resampling import resample_volume, warp_volume
from regpipe.core.threads import limit_threads
from regpipe.core.velocity import VelocityFields
from regpipe.core.volume import Volume
from regpipe.data.alignment import LinearAlignment
from regpipe.data.session import Session
from regpipe.registration.solver.solve import solve_group
from regpipe.registration.stack import build_image_stack
from regpipe.simulation.head import draw_texture

CONTRASTS = ("flair", "t1", "t1ce", "t2")
CONTRAST_SETS = (*((contrast,) for contrast in CONTRASTS), ("flair", "t1"), ("t1ce", "t2"), CONTRASTS)
SHIFT_MM, INFILTRATION_MM, DRIFT_MM = 8, 5, 0.6
GRID = Grid(case_model.SHAPE, np.eye(4))
VELOCITY_GRID = Grid(tuple(size // 2 for size in GRID.shape), np.diag([2, 2, 2, 1.0]))

type Landmarks = dict[str, list[np.ndarray]]
"""For "near" and "far", every session's (3, n) points."""


def acquire_image(ideal: Volume, rng: np.random.Generator) -> Volume:
    signal = ideal.data.clip(0) ** rng.uniform(0.75, 1.3) * np.exp(0.04 * draw_texture(rng, GRID, 60))
    spacing_mm = np.roll([1, 1, rng.choice([1, 1, 3, 5])], rng.choice([0, 0, 0, 1, 2]))
    slices = smooth_volume(ideal.with_data(signal), spacing_mm / 2.355, GRID.with_spacing(spacing_mm))
    real, imaginary = rng.uniform(0.035, 0.06) * rng.standard_normal((2, *slices.grid.shape), np.float32)
    return slices.with_data(np.hypot(slices.data + real, imaginary))


def simulate_sessions(directory: Path, rng: np.random.Generator) -> tuple[list[Session], Landmarks]:
    """Three sessions. Infiltrated tissue takes the median intensity of the tumor's rim, which is dark on T1."""
    anatomy = {
        name: case_model.load_anatomy(directory / f"{name}.nii.gz", directory / "seg.nii.gz") for name in CONTRASTS
    }
    flair, tumor = anatomy["flair"]
    brain, rim = ndimage.binary_fill_holes(flair > 0), tumor & ~ndimage.binary_erosion(tumor, iterations=6)
    velocity = case_model.compute_mass_effect_velocity(flair, brain, tumor)
    velocity *= case_model.find_flow_duration(velocity, tumor, SHIFT_MM)
    front_distance = ndimage.distance_transform_edt(~tumor) * np.exp(0.45 * draw_texture(rng, GRID, 16))
    front_distance[(flair < 0.6) & ~tumor] = np.inf
    initial_landmarks = case_model.draw_landmarks(brain, front_distance <= INFILTRATION_MM, rng)

    sessions, landmarks = [], {region: [] for region in initial_landmarks}
    for progress in (0, 0.5, 1):
        drift = DRIFT_MM * np.stack([draw_texture(rng, VELOCITY_GRID, 24) for _ in range(3)])
        velocities = VelocityFields((progress * velocity + drift)[None] / 2, VELOCITY_GRID, get_numpy_backend())
        (truth,) = velocities.to_deformations()
        for region, points in initial_landmarks.items():
            landmarks[region].append(truth.forward(points))
        lesion = front_distance <= INFILTRATION_MM * progress
        infiltration = 0.85 * smooth_volume(Volume(lesion & ~tumor, GRID), 1).data
        images = {
            name: acquire_image(warp_array(image + infiltration * (np.median(image[rim]) - image), truth.inverse), rng)
            for name, (image, _) in anatomy.items()
        }
        primary_image, threshold = images.pop("flair"), 0.55 + 0.12 * draw_texture(rng, GRID, 12)
        segmentation = Volume(smooth_volume(warp_array(lesion, truth.inverse), 2).data > threshold, GRID)
        masks = (resample_volume(mask, primary_image.grid) for mask in (warp_array(brain, truth.inverse), segmentation))
        secondary_images = {name: misalign_image(image, rng) for name, image in images.items()}
        sessions.append(Session(directory.name, primary_image, *masks, secondary_images=secondary_images))
    return sessions, landmarks


def misalign_image(image: Volume, rng: np.random.Generator) -> Volume:
    """Coregistration between contrasts is never exact."""
    rotation = Rotation.from_rotvec(rng.normal(0, 0.1, 3), degrees=True).as_matrix()
    center = GRID.get_corners().mean(axis=1)
    affine = build_anchored_affine(rotation, center, center + rng.normal(0, 0.1, 3))
    return Volume(image.data, image.grid.transform(affine))


def warp_array(data: np.ndarray, field: DisplacementField) -> Volume:
    return warp_volume(Volume(data, GRID), field, GRID)


def compute_error_mm(deformations: list[Deformation], points: list[np.ndarray]) -> float:
    pairs = permutations(zip(deformations, points, strict=True), 2)
    errors = [target.forward(source.inverse(start)) - expected for (source, start), (target, expected) in pairs]
    return float(np.linalg.norm(errors, axis=1).mean())


def measure_solver(sessions: list[Session], landmarks: Landmarks, contrasts: tuple[str, ...]) -> list[float]:
    """The near and far errors, and the CPU seconds from aligned sessions to fields."""
    start, alignment = time.process_time(), LinearAlignment(GRID, [np.eye(4)] * len(sessions))
    deformations = solve_group(build_image_stack(sessions, alignment, contrasts), get_numpy_backend())
    seconds = time.process_time() - start
    return [*(compute_error_mm(deformations, points) for points in landmarks.values()), seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    with limit_threads(arguments.threads):
        cases = [simulate_sessions(directory, rng) for directory in arguments.directories]
        print("| Contrasts | Near (mm) | Far (mm) | CPU seconds |\n| --- | --- | --- | --- |")
        for contrasts in CONTRAST_SETS:
            near_mm, far_mm, seconds = np.mean([measure_solver(*case, contrasts) for case in cases], axis=0)
            print(f"| {', '.join(contrasts)} | {near_mm:.3f} | {far_mm:.3f} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
