"""Write benchmark cases: longitudinal series with known correspondences, each simulated from one real glioma scan.

    python benchmarks/make_cases.py DATA_DIR CASES_DIR
    python benchmarks/make_cases.py DATA_DIR CASES_DIR --anatomy 01479 --seed 51 --shift 6 --infiltration 4

DATA_DIR has a directory for each case, such as 01476 or BraTS2021_01476, with *flair.nii.gz and *seg.nii.gz.
The tumor displaces tissue, which a registration should recover, and infiltrates it, which it should not follow. Each
session has its own smooth drift, contrast, bias field, slice thickness, noise and inexact tumor mask.
"""

import argparse
import csv
import json
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import case_model
import nibabel as nib
import numpy as np
from case_files import get_image_path
from case_model import advect_points, draw_smooth_noise
from scipy import ndimage

AFFINE = nib.affines.from_matvec(np.eye(3), (-88, -130, -76))
RAS_TO_LPS = (-1, -1, 1)
DRIFT_MM = 0.6
SLICE_THICKNESSES_MM, CLINICAL_SLICE_THICKNESSES_MM = (1, 1, 4), (3, 4, 5)


@dataclass(frozen=True)
class CaseSpec:
    """`shift_mm` and `infiltration_mm` are reached in the last session. `anatomy` is a BraTS case's number."""

    anatomy: str = ""
    seed: int = 0
    shift_mm: float = 7
    infiltration_mm: float = 5
    session_count: int = 3
    is_clinical: bool = False


STANDARD_CASES = {
    "mild": CaseSpec("01476", seed=1, shift_mm=4, infiltration_mm=3),
    "moderate": CaseSpec("01481", seed=2, shift_mm=8, infiltration_mm=5),
    "severe": CaseSpec("01485", seed=3, shift_mm=14, infiltration_mm=7),
}


@dataclass(frozen=True)
class SimulatedSession:
    """`images` are by kind, and `landmarks` by region: (3, n) voxel indices."""

    images: dict[str, np.ndarray]
    landmarks: dict[str, np.ndarray]
    true_volumes: dict[str, float]


class GrowingTumor:
    """An anatomy, and the growth of its tumor from `progress` 0 to 1."""

    def __init__(self, image: np.ndarray, tumor_mask: np.ndarray, spec: CaseSpec, rng: np.random.Generator) -> None:
        self._rng, self._infiltration_mm, self._tumor_mask = rng, spec.infiltration_mm, tumor_mask
        self._brain_mask, self._is_clinical = ndimage.binary_fill_holes(image > 0), spec.is_clinical
        self._image = image = ndimage.gaussian_filter(image, 0.5)
        self._velocity = case_model.compute_mass_effect_velocity(image, self._brain_mask, tumor_mask)
        self._duration = case_model.find_flow_duration(self._velocity, tumor_mask, spec.shift_mm)

        # The infiltration front is an irregular level set of the distance to the tumor, and does not enter CSF.
        distance = ndimage.distance_transform_edt(~tumor_mask) * np.exp(0.45 * draw_smooth_noise(rng, 8))
        self._front_distance = np.where(tumor_mask | (image >= 0.6), distance, np.inf)
        lesion_intensity = max(np.median(image[tumor_mask]), 1.4) * (1 + 0.05 * draw_smooth_noise(rng, 5))
        self._lesion_contrast = (lesion_intensity - image).clip(0)
        self._landmarks = case_model.draw_landmarks(self._brain_mask, self._get_lesion_mask(1), rng)

    def simulate_session(self, progress: float, slice_mm: int) -> SimulatedSession:
        rng, duration = self._rng, self._duration * progress
        drift = DRIFT_MM * np.stack([draw_smooth_noise(rng, 12)[case_model.VELOCITY_GRID] for _ in range(3)])
        source_indices = case_model.compute_source_indices(
            lambda points: advect_points(self._velocity, advect_points(drift, points, -1), -duration)
        )

        lesion_mask = self._get_lesion_mask(progress)
        image = self._image + 0.85 * ndimage.gaussian_filter(lesion_mask.astype(np.float32), 1) * self._lesion_contrast
        brain_mask, lesion_mask, propagated_tumor_mask = (
            ndimage.map_coordinates(mask, source_indices, np.float32, order=1) > 0.5
            for mask in (self._brain_mask, lesion_mask, self._tumor_mask)
        )
        image = ndimage.map_coordinates(image, source_indices, order=3)
        if self._is_clinical:
            image = case_model.add_clinical_variation(image, brain_mask, rng)
        scan = case_model.simulate_acquisition(image, slice_mm, rng)
        threshold = (0.55 + 0.12 * draw_smooth_noise(rng, 6)).clip(0.2, 0.9)
        segmentation = ndimage.gaussian_filter(lesion_mask.astype(np.float32), 2) > threshold
        images = {
            "flair": (scan * brain_mask * rng.uniform(200, 900)).astype(np.int16),
            "brain": brain_mask.astype(np.uint8),
            "tumor": (segmentation & brain_mask).astype(np.uint8),
        }
        landmarks = {
            region: advect_points(drift, advect_points(self._velocity, points, duration), 1)
            for region, points in self._landmarks.items()
        }
        true_volumes = {"lesion_ml": lesion_mask.sum() / 1000, "carried_tumor_ml": propagated_tumor_mask.sum() / 1000}
        return SimulatedSession(images, landmarks, true_volumes)

    def _get_lesion_mask(self, progress: float) -> np.ndarray:
        return self._front_distance <= self._infiltration_mm * progress


def find_anatomy_paths(data_directory: Path, anatomy: str) -> tuple[Path, Path]:
    """The FLAIR and the tumor labels of a BraTS case."""

    def find_path(kind: str) -> Path:
        candidates = data_directory.glob(f"*/*{kind}.nii.gz")
        paths = [path for path in candidates if f"_{path.parent.name}".endswith(f"_{anatomy}")]
        if len(paths) != 1:
            raise SystemExit(f"{data_directory}: has {len(paths)} files *{kind}.nii.gz of case {anatomy}; expected 1")
        return paths[0]

    return find_path("flair"), find_path("seg")


def write_session_images(case_directory: Path, session_index: int, images: dict[str, np.ndarray]) -> None:
    for kind, data in images.items():
        image = nib.Nifti1Image(data, AFFINE)
        image.set_qform(AFFINE, "scanner")
        image.set_sform(AFFINE, "scanner")
        nib.save(image, get_image_path(case_directory, session_index, kind))


def write_case(flair_path: Path, labels_path: Path, spec: CaseSpec, output_directory: Path) -> None:
    """Write the files that `case_files` describes into an existing directory."""
    rng = np.random.default_rng(spec.seed)
    tumor = GrowingTumor(*case_model.load_anatomy(flair_path, labels_path), spec, rng)
    choices = CLINICAL_SLICE_THICKNESSES_MM if spec.is_clinical else SLICE_THICKNESSES_MM
    slice_thicknesses = rng.permutation(np.resize(choices, spec.session_count)).tolist()
    rows, true_volumes = [("visit", "region", "landmark", "x", "y", "z")], []
    for session_index, progress in enumerate(np.linspace(0, 1, spec.session_count).tolist()):
        session = tumor.simulate_session(progress, slice_thicknesses[session_index])
        write_session_images(output_directory, session_index, session.images)
        for region, indices in session.landmarks.items():
            points = (nib.affines.apply_affine(AFFINE, indices.T) * RAS_TO_LPS).round(3)
            rows += [(session_index, region, number, *point) for number, point in enumerate(points)]
        true_volumes.append(session.true_volumes)
    with (output_directory / "landmarks.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    truth = {"slice_mm": slice_thicknesses, "visits": true_volumes}
    (output_directory / "truth.json").write_text(json.dumps(truth, indent=1))


def parse_arguments() -> tuple[argparse.Namespace, dict[str, CaseSpec]]:
    """The arguments, and the requested cases by name."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA_DIR")
    parser.add_argument("cases_directory", type=Path, metavar="CASES_DIR")
    selection = parser.add_mutually_exclusive_group()
    selection.add_argument("--cases", nargs="+", choices=STANDARD_CASES, default=list(STANDARD_CASES))
    selection.add_argument("--anatomy", help="write only CASES_DIR/ANATOMY-seedSEED, from this BraTS case")
    custom = parser.add_argument_group("with --anatomy", argument_default=argparse.SUPPRESS)
    custom.add_argument("--seed", type=int, help=f"default: {CaseSpec.seed}")
    custom.add_argument("--shift", dest="shift_mm", type=float, help=f"default: {CaseSpec.shift_mm}")
    custom.add_argument(
        "--infiltration", dest="infiltration_mm", type=float, help=f"default: {CaseSpec.infiltration_mm}"
    )
    custom.add_argument("--sessions", dest="session_count", type=int, help=f"default: {CaseSpec.session_count}")
    custom.add_argument(
        "--clinical", dest="is_clinical", action="store_true", help="thick slices, new lesions, texture and ghosting"
    )
    arguments = parser.parse_args()
    spec = replace(CaseSpec(), **{key: value for key, value in vars(arguments).items() if hasattr(CaseSpec, key)})
    if spec.anatomy:
        if spec.session_count < 2 or min(spec.seed, spec.shift_mm, spec.infiltration_mm) < 0:
            parser.error("--sessions must be at least 2, and --seed, --shift and --infiltration at least 0")
        return arguments, {f"{spec.anatomy}-seed{spec.seed}": spec}
    if vars(arguments).keys() & {"seed", "shift_mm", "infiltration_mm", "session_count", "is_clinical"}:
        parser.error("--seed, --shift, --infiltration, --sessions and --clinical require --anatomy")
    return arguments, {name: STANDARD_CASES[name] for name in arguments.cases}


def main() -> None:
    arguments, specs = parse_arguments()
    input_paths = {name: find_anatomy_paths(arguments.data_directory, spec.anatomy) for name, spec in specs.items()}
    if existing := [path for name in specs if (path := arguments.cases_directory / name).exists()]:
        raise SystemExit(f"{existing[0]}: already exists; remove it, or choose another CASES_DIR")
    arguments.cases_directory.mkdir(parents=True, exist_ok=True)
    for name, spec in specs.items():
        with TemporaryDirectory(prefix=".partial-", dir=arguments.cases_directory) as temporary_directory:
            (case_directory := Path(temporary_directory, name)).mkdir()
            write_case(*input_paths[name], spec, case_directory)
            print(case_directory.rename(arguments.cases_directory / name), flush=True)


if __name__ == "__main__":
    main()
