"""Write benchmark cases from two real sessions of one subject, with and without a known mass effect.

    python benchmarks/real_cases.py FIRST_DIR SECOND_DIR CASE_DIR

Each directory has skull-stripped, coregistered flair, t1ce, seg and synthseg (.nii.gz). CASE_DIR gets the rigidly
aligned pair at 1 mm, with SynthSeg's lateral ventricles (model-labelled). CASE_DIR/pushed gets the same pair with the
second session deformed, and the true positions of points in that session before and after the deformation.
"""

import argparse
from pathlib import Path

import case_model
import nibabel as nib
import numpy as np
import SimpleITK as sitk  # noqa: N813
from case_files import PUSHED_DIRECTORY, PUSHED_POINTS
from make_cases import AFFINE, RAS_TO_LPS, write_session_images
from scipy import ndimage

LATERAL_VENTRICLE_LABELS = (4, 43)
type Images = dict[str, np.ndarray]


def read_session(directory: Path) -> dict[str, sitk.Image]:
    flair, t1ce, tumor, labels = (
        sitk.ReadImage(directory / f"{name}.nii.gz", sitk.sitkFloat32) for name in ("flair", "t1ce", "seg", "synthseg")
    )
    left, right = (labels == label for label in LATERAL_VENTRICLE_LABELS)
    masks = {"brain": sitk.BinaryFillhole(t1ce > 0), "tumor": tumor > 0, "ventricles": left | right}
    return {"flair": flair} | {kind: sitk.Cast(mask, sitk.sitkFloat32) for kind, mask in masks.items()}


def align_rigidly(fixed: dict[str, sitk.Image], moving: dict[str, sitk.Image]) -> sitk.Transform:
    """The benchmark's own alignment, so that it favors no method."""
    registration = sitk.ImageRegistrationMethod()
    registration.SetInitialTransform(
        sitk.CenteredTransformInitializer(fixed["brain"], moving["brain"], sitk.Euler3DTransform())
    )
    registration.SetMetricAsCorrelation()
    registration.SetOptimizerAsRegularStepGradientDescent(2, 0.01, 100, gradientMagnitudeTolerance=1e-9)
    registration.SetOptimizerScalesFromPhysicalShift()
    registration.SetShrinkFactorsPerLevel([6, 3])
    registration.SetSmoothingSigmasPerLevel([3, 1.5])
    return registration.Execute(fixed["flair"], moving["flair"])


def resample_pair(first: dict[str, sitk.Image], second: dict[str, sitk.Image]) -> list[Images]:
    """Both sessions on the benchmark's grid, which is centered on the first brain."""
    (box,) = ndimage.find_objects(sitk.GetArrayFromImage(first["brain"]).T.astype(np.uint8))
    center = first["brain"].TransformContinuousIndexToPhysicalPoint([(axis.start + axis.stop - 1) / 2 for axis in box])
    grid = sitk.Image(case_model.SHAPE, sitk.sitkFloat32)
    grid.SetDirection(np.diag(RAS_TO_LPS).ravel().tolist())
    grid.SetOrigin(center - np.multiply(case_model.SHAPE, RAS_TO_LPS) / 2)
    return [
        {kind: sitk.GetArrayFromImage(sitk.Resample(image, grid, transform)).T for kind, image in images.items()}
        for images, transform in ((first, sitk.Transform()), (second, align_rigidly(first, second)))
    ]


def threshold_masks(images: Images) -> Images:
    return {kind: data if kind == "flair" else (data > 0.5).astype(np.uint8) for kind, data in images.items()}


def add_mass_effect(first: Images, second: Images, shift_mm: float) -> tuple[Images, dict[str, np.ndarray]]:
    """The deformed second session, and by region its (2, n, 3) points before and after, in LPS mm."""
    flair, brain, tumor = second["flair"], second["brain"] > 0, second["tumor"] > 0
    signal = flair - np.median(flair[~brain])
    velocity = case_model.compute_mass_effect_velocity(signal / np.median(signal[brain]), brain, tumor)
    duration = case_model.find_flow_duration(velocity, tumor, shift_mm)
    indices = case_model.compute_source_indices(lambda points: case_model.advect_points(velocity, points, -duration))
    images = {
        kind: ndimage.map_coordinates(data, indices, np.float32, order=3 if kind == "flair" else 1)
        for kind, data in second.items()
    }
    landmarks = case_model.draw_landmarks(brain, tumor | (first["tumor"] > 0), np.random.default_rng(0))
    pairs = {region: (p.T, case_model.advect_points(velocity, p, duration).T) for region, p in landmarks.items()}
    points = {region: nib.affines.apply_affine(AFFINE, pair) * RAS_TO_LPS for region, pair in pairs.items()}
    return threshold_masks(images), points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("session_directories", type=Path, nargs=2, metavar="SESSION_DIR")
    parser.add_argument("case_directory", type=Path, metavar="CASE_DIR")
    parser.add_argument("--shift", type=float, default=7, help="of the tumor's boundary, in mm; default: 7")
    arguments = parser.parse_args()
    if arguments.case_directory.exists():
        raise SystemExit(f"{arguments.case_directory}: already exists; remove it, or choose another CASE_DIR")
    first, second = map(threshold_masks, resample_pair(*map(read_session, arguments.session_directories)))
    pushed, points = add_mass_effect(first, second, arguments.shift)
    pushed_directory = arguments.case_directory / PUSHED_DIRECTORY
    pushed_directory.mkdir(parents=True)
    for directory, sessions in ((arguments.case_directory, (first, second)), (pushed_directory, (first, pushed))):
        for index, images in enumerate(sessions):
            write_session_images(directory, index, images)
    np.savez(pushed_directory / PUSHED_POINTS, **points)


if __name__ == "__main__":
    main()
