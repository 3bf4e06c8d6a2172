"""Score a registration of a benchmark case against its true landmarks, and print the scores as JSON.

    python benchmarks/score_case.py CASE_DIR RESULT_DIR/result.json
    python benchmarks/score_case.py CASE_DIR FIELD...

A FIELD is the ITK displacement field that resamples a session into the common space. Without any, the unregistered
scans are scored. This shares no code with regpipe: SimpleITK reads the fields, and SciPy interpolates them.
"""

import argparse
import csv
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import permutations
from pathlib import Path

import numpy as np
import SimpleITK as sitk  # noqa: N813
from case_files import list_image_paths
from scipy.ndimage import map_coordinates

type PointMap = Callable[[np.ndarray], np.ndarray]

_MAX_ITERATIONS, _STEP_SIZE, _TOLERANCE_MM = 200, 0.3, 1e-5


class ItkField:
    """A displacement field that is constant beyond its grid. Points are (n, 3), in LPS mm."""

    def __init__(self, path: Path) -> None:
        self._image = sitk.ReadImage(path, sitk.sitkVectorFloat64)
        self._vectors = sitk.GetArrayFromImage(self._image).T  # (3, x, y, z)
        index_to_world = np.reshape(self._image.GetDirection(), (3, 3)) @ np.diag(self._image.GetSpacing())
        self._world_to_index = np.linalg.inv(index_to_world)

    def transform_points(self, points: np.ndarray) -> np.ndarray:
        indices = (points - self._image.GetOrigin()) @ self._world_to_index.T
        displacements = [map_coordinates(component, indices.T, order=1, mode="nearest") for component in self._vectors]
        return points + np.transpose(displacements)

    def invert_points(self, targets: np.ndarray) -> np.ndarray:
        """Solve `transform_points(x) = targets` by fixed-point iteration, damped so that it converges in expansions."""
        points = targets
        for _ in range(_MAX_ITERATIONS):
            residuals = targets - self.transform_points(points)
            if abs(residuals).max() < _TOLERANCE_MM:
                break
            points = points + _STEP_SIZE * residuals
        return points

    def count_folded_voxels(self, mask_path: Path) -> int:
        """The grid points that map into the mask and have a non-positive Jacobian determinant."""
        transform = sitk.DisplacementFieldTransform(sitk.Image(self._image))  # it takes ownership of the image
        warped_mask = sitk.Resample(sitk.ReadImage(mask_path), self._image, transform, sitk.sitkNearestNeighbor)
        mask = sitk.GetArrayFromImage(warped_mask).T > 0
        gradients = np.stack([np.gradient(self._vectors, axis=axis)[:, mask].T for axis in (1, 2, 3)], axis=-1)
        return int(np.count_nonzero(np.linalg.det(np.eye(3) + gradients @ self._world_to_index) <= 0))


def read_landmarks(case_directory: Path) -> dict[str, np.ndarray]:
    """By region, (sessions, n, 3) points in LPS mm."""
    points = defaultdict(lambda: defaultdict(list))
    with (case_directory / "landmarks.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            points[row["region"]][int(row["visit"])].append((row["x"], row["y"], row["z"]))
    return {region: np.array([rows[index] for index in sorted(rows)], float) for region, rows in points.items()}


def list_result_paths(metadata_path: Path, key: str) -> list[Path]:
    """Each session's file that result.json names under `key`."""
    return [metadata_path.parent / scan[key] for scan in json.loads(metadata_path.read_text())["scans"]]


def compute_landmark_error(
    landmarks: np.ndarray, into_common_space: Sequence[PointMap], into_sessions: Sequence[PointMap]
) -> float:
    """The mean target registration error in mm, over all ordered pairs of sessions."""
    common_points = [transform(points) for transform, points in zip(into_common_space, landmarks, strict=True)]
    pairs = permutations(range(len(landmarks)), 2)
    errors = [into_sessions[target](common_points[source]) - landmarks[target] for source, target in pairs]
    return float(np.linalg.norm(errors, axis=-1).mean())


def score_fields(case_directory: Path, field_paths: Sequence[Path]) -> dict[str, float]:
    """The landmark error in each region, and the number of folded voxels in the brains."""
    brain_paths = list_image_paths(case_directory, "brain")
    if field_paths and len(field_paths) != len(brain_paths):
        raise SystemExit(f"{case_directory}: has {len(brain_paths)} sessions, but got {len(field_paths)} fields")
    fields, identities = list(map(ItkField, field_paths)), [np.asarray] * len(brain_paths)
    inverse_maps = [field.invert_points for field in fields] or identities
    forward_maps = [field.transform_points for field in fields] or identities
    errors = {
        f"{region}_mm": round(compute_landmark_error(landmarks, inverse_maps, forward_maps), 3)
        for region, landmarks in read_landmarks(case_directory).items()
    }
    return errors | {"folded_voxels": sum(map(ItkField.count_folded_voxels, fields, brain_paths))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case_directory", type=Path, metavar="CASE_DIR")
    parser.add_argument("paths", type=Path, nargs="*", metavar="FIELD", help="in session order, or one result.json")
    arguments = parser.parse_args()
    paths = arguments.paths
    field_paths = list_result_paths(paths[0], "to_mean") if [path.suffix for path in paths] == [".json"] else paths
    print(json.dumps(score_fields(arguments.case_directory, field_paths)))


if __name__ == "__main__":
    main()
