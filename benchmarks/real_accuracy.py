"""Push error and ventricle Dice of `regpipe register` on cases from real_cases.py.

    python benchmarks/real_accuracy.py cases/045-049 cases/013-045
    python benchmarks/real_accuracy.py cases/045-049 -- --method greedy --preset tuned

A point of the second session and its displaced copy in the pushed pair are the same tissue. The push error is the
distance between their positions in the first session, by the two registrations. It misses an error that both share.
Options after `--` go to `regpipe register`.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
from case_files import (
    PUSHED_DIRECTORY,
    PUSHED_POINTS,
    REGPIPE,
    build_register_arguments,
    list_image_paths,
    split_command_line,
)
from make_cases import AFFINE, RAS_TO_LPS
from processes import measure_process
from scipy import ndimage
from score_case import ItkField, list_result_paths


def register_pair(case_directory: Path, options: list[str], output_directory: Path) -> list[ItkField]:
    arguments = build_register_arguments(case_directory)
    measure_process(REGPIPE, "register", *arguments, "--no-report", "--out", output_directory, *options)
    return list(map(ItkField, list_result_paths(output_directory / "result.json", "to_mean")))


def compute_ventricle_dice(case_directory: Path, first: ItkField, second: ItkField) -> float:
    """On a fifth of the first session's voxels within 4 mm of either session's ventricles."""
    fixed, moving = (nib.load(path).get_fdata() for path in list_image_paths(case_directory, "ventricles"))
    indices = np.argwhere(ndimage.binary_dilation(fixed + moving, iterations=4))[::5]
    points = second.transform_points(first.invert_points(nib.affines.apply_affine(AFFINE, indices) * RAS_TO_LPS))
    moving_indices = nib.affines.apply_affine(np.linalg.inv(AFFINE), points * RAS_TO_LPS)
    expected, actual = fixed[*indices.T] > 0.5, ndimage.map_coordinates(moving, moving_indices.T, order=1) > 0.5
    return 2 * np.sum(expected & actual) / (expected.sum() + actual.sum())


def measure_case(case_directory: Path, options: list[str], work_directory: Path) -> dict[str, float]:
    pushed_directory = case_directory / PUSHED_DIRECTORY
    original = register_pair(case_directory, options, work_directory / "original")
    pushed = register_pair(pushed_directory, options, work_directory / "pushed")
    row = {}
    for region, point_sets in np.load(pushed_directory / PUSHED_POINTS).items():
        expected, actual = (
            first.transform_points(second.invert_points(points))
            for (first, second), points in zip((original, pushed), point_sets, strict=True)
        )
        row[f"push_{region}_mm"] = np.linalg.norm(actual - expected, axis=1).mean()
    row["ventricle_dice"] = compute_ventricle_dice(case_directory, *original)
    brain_paths = list_image_paths(case_directory, "brain") + list_image_paths(pushed_directory, "brain")
    return row | {"folded_voxels": sum(map(ItkField.count_folded_voxels, original + pushed, brain_paths))}


def main() -> None:
    script_arguments, register_options = split_command_line()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path, nargs="+")
    for case_directory in parser.parse_args(script_arguments).cases:
        with TemporaryDirectory() as work_directory:
            row = measure_case(case_directory, register_options, Path(work_directory))
        print(case_directory.name, *(f"{name}={value:.3g}" for name, value in row.items()), flush=True)


if __name__ == "__main__":
    main()
