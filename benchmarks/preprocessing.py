"""Run time of one session's normalization and the error of its template affine, compared with antspyx's defaults.

    python benchmarks/preprocessing.py DATA [--threads 2]

DATA holds `longitudinal/SUBJECT/study*_FLAIR.nii.gz` (raw heads) and `glioma/CASE/flair.nii.gz` (skull-stripped).
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter, process_time

import numpy as np
from scipy.spatial.transform import Rotation

from regpipe.core.affine import apply_affine, build_anchored_affine
from regpipe.core.resampling import resample_volume
from regpipe.core.threads import limit_threads
from regpipe.core.tools import ANTS, require_tools, run_tool
from regpipe.core.volume import Volume
from regpipe.data.session import Session
from regpipe.io import icbm
from regpipe.io.images.itk import RAS_TO_LPS
from regpipe.io.images.reader import read_image
from regpipe.preprocessing.normalization import normalize_session

RAS_TO_LPS_AFFINE = np.diag([*RAS_TO_LPS, 1.0])


def run_ants(function_name: str, **volumes: Volume) -> np.ndarray:
    """The result of a function in preprocessing_ants.py."""
    arrays = {name: volume.data for name, volume in volumes.items()}
    arrays |= {f"{name}_affine": RAS_TO_LPS_AFFINE @ volume.grid.affine for name, volume in volumes.items()}
    script = Path(__file__).resolve().with_name("preprocessing_ants.py")
    with tempfile.TemporaryDirectory() as directory:
        np.savez(Path(directory, "input.npz"), **arrays)
        run_tool("ANTs", [*ANTS.get_python_command(), script, function_name], Path(directory))
        return np.load(Path(directory, "output.npy"))


def register_with_ants(fixed: Volume, moving: Volume) -> np.ndarray:
    """The 4x4 map from the fixed volume's RAS points to the moving one's."""
    matrix, shift, center = np.split(run_ants("register_affine", fixed=fixed, moving=moving), [9, 12])
    return RAS_TO_LPS_AFFINE @ build_anchored_affine(matrix.reshape(3, 3), center, center + shift) @ RAS_TO_LPS_AFFINE


def time_ants(scan: Volume) -> list[float]:
    template, brain_mask = icbm.load_t1(), icbm.load_brain_mask()
    return run_ants("time_preprocessing", scan=scan, template=template, brain_mask=brain_mask).tolist()


def measure_seconds(function: Callable[[Volume], object], scan: Volume) -> list[float]:
    """Wall seconds, and CPU seconds on all threads."""
    wall_start, cpu_start = perf_counter(), process_time()
    function(scan)
    return [perf_counter() - wall_start, process_time() - cpu_start]


def normalize_image(scan: Volume) -> Session:
    return normalize_session(Session("scan", scan))


def strip_skull(session: Session) -> Volume:
    return session.corrected_image.with_data(session.corrected_image.data * session.brain_mask.data)


def measure_recovery_errors(scan: Volume, rng: np.random.Generator) -> list[float]:
    """The mean error in the brain, in mm, with which regpipe and ANTs recover a random affine.

    regpipe registers the scan and its transformed copy to the template, and composes the affines. ANTs has the easier
    task of registering them directly, skull-stripped and bias-corrected.
    """
    before = normalize_image(scan)
    points = apply_affine(scan.grid.affine, np.nonzero(before.brain_mask.data))[:, ::50]
    rotation = Rotation.from_rotvec(rng.uniform(-10, 10, 3), degrees=True).as_matrix()
    matrix = rotation @ (np.diag(rng.uniform(0.95, 1.05, 3)) + np.triu(rng.uniform(-0.03, 0.03, (3, 3)), 1))
    center = points.mean(axis=1)
    expected = build_anchored_affine(matrix, center, center + rng.uniform(-10, 10, 3))
    foreground = apply_affine(expected @ scan.grid.affine, np.nonzero(scan.data))
    after = normalize_image(resample_volume(scan, scan.grid.enclose_points(foreground, 10), np.linalg.inv(expected)))
    estimates = [
        after.template_affine @ np.linalg.inv(before.template_affine),
        register_with_ants(strip_skull(before), strip_skull(after)),
    ]
    return [np.linalg.norm(apply_affine(estimate - expected, points), axis=0).mean() for estimate in estimates]


def print_table(columns: list[str], paths: list[Path], measure: Callable[[Volume], list[float]]) -> np.ndarray:
    """Returns the measurements, a row for each path."""

    def print_row(cells: list[str]) -> None:
        print("|", " | ".join(cells), "|", flush=True)

    print()
    print_row(["Scan", *columns])
    print_row(["---"] * (len(columns) + 1))
    rows = []
    for path in paths:
        rows.append(measure(read_image(path)))
        print_row([f"{path.parent.name}/{path.name}", *(f"{value:.2f}" for value in rows[-1])])
    print_row(["Mean", *(f"{value:.2f}" for value in np.mean(rows, axis=0))])
    return np.array(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    heads = sorted(options.data.glob("longitudinal/*/study*_FLAIR.nii.gz"))
    brains = sorted(options.data.glob("glioma/*/flair.nii.gz"))[:2]
    if not heads:
        parser.error(f"{options.data} holds no longitudinal/*/study*_FLAIR.nii.gz")
    require_tools([ANTS])
    rng = np.random.default_rng(0)
    with limit_threads(options.threads):
        first_seconds, _ = measure_seconds(normalize_image, read_image(heads[0]))
        times = print_table(
            ["regpipe (s)", "regpipe (CPU s)", "antspyx (s)", "antspyx (CPU s)"],
            [head for head in heads if head.name.startswith("study1")],  # antspyx takes a minute for each
            lambda scan: measure_seconds(normalize_image, scan) + time_ants(scan),
        )
        errors = print_table(
            ["regpipe (mm)", "antspyx (mm)"], heads + brains, lambda scan: measure_recovery_errors(scan, rng)
        )
    wall_ratio, cpu_ratio = (times[:, :2] / times[:, 2:]).max(axis=0)
    excess = errors[:, 0] - errors[:, 1]
    print(f"\nThe first call, which loads the template and the kernels: {first_seconds:.1f} s (target: under 30)")
    print(f"The largest fraction of antspyx's time: {wall_ratio:.3f} wall, {cpu_ratio:.3f} CPU (target: under 0.5)")
    print(f"Error above antspyx's: {excess.mean():.2f} mm, and at most {excess.max():.2f} (target: up to 0.2)")


if __name__ == "__main__":
    main()
