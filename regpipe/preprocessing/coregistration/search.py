"""Multi-start rigid registration between two contrasts of one head, by mutual information."""

from dataclasses import dataclass, replace
from functools import partial
from heapq import nlargest
from operator import itemgetter
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation

from regpipe.core.affine import apply_affine
from regpipe.core.filters import smooth_volume
from regpipe.core.intensity import (
    compute_foreground_mask,
    divide_by_local_mean,
    estimate_tissue_intensity,
    subtract_black_level,
)
from regpipe.core.kernels.cpu.mutual_information import BIN_COUNT
from regpipe.core.sampling import is_in_field_of_view, sample_volume
from regpipe.core.volume import Volume
from regpipe.errors import ImplausibleError
from regpipe.preprocessing.mutual_information import evaluate_mutual_information

_RADIUS_MM = 60  # the 6 parameters are a translation and a rotation vector, in mm at this radius
_INITIAL_ROTATIONS = np.radians(25) * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)])
_INITIAL_Z_OFFSETS_MM = (0, -30, 30)  # a neck or a cropped vertex shifts the centroid
_CANDIDATE_COUNT = 5
_MIN_POINT_COUNT = 200
_MIN_TISSUE_ML = 10
_BIAS_FIELD_SIGMA_MM = 12
_TISSUE_SPREAD = 0.25  # half of the bins cover values this near the local mean, and few cover fat
_DEPTH_SIGMA_MM = 20
_PEAK_OFFSET_MM = 4
_EARLY_STOP_PEAK = 0.06
_OPTIMIZER_OPTIONS = {"maxiter": 30, "ftol": 1e-6}


@dataclass(frozen=True)
class _Level:
    point_count: int
    includes_outline: bool  # outlines widen the capture range, but differ between two skull-strippings


_SEARCH, _COARSE, _FINE = _Level(3_000, True), _Level(10_000, False), _Level(50_000, False)
_COARSE_SPACING_MM, _FINE_SPACING_MM = 3, 1.5


@dataclass(frozen=True, eq=False)
class ContrastPyramid:
    """One image's `images` by level, from 0 to 1, with its foreground and its non-dark voxels on the coarse grid."""

    images: dict[_Level, Volume]
    foreground_fraction: Volume
    tissue_mask: Volume

    @classmethod
    def from_volume(cls, image: Volume, contrast: str) -> Self:
        foreground = compute_foreground_mask(image)
        values = subtract_black_level(image, foreground).data
        normalized = image.with_data(np.minimum(values / estimate_tissue_intensity(values), 3))
        fine = smooth_volume(normalized, 0.9, image.grid.with_spacing(_FINE_SPACING_MM))
        coarse = smooth_volume(fine, 1.5, fine.grid.with_spacing(_COARSE_SPACING_MM))
        tissue_mask = coarse.with_data(coarse.data > 0.3)
        if (tissue_ml := tissue_mask.nonzero_ml) < _MIN_TISSUE_ML:
            raise ImplausibleError(
                f"{contrast} has {tissue_ml:.0f} ml of tissue; coregistration needs {_MIN_TISSUE_ML}"
            )
        # Bias fields differ between contrasts, and can have more mutual information than the anatomy.
        fine = divide_by_local_mean(fine, coarse, tissue_mask.data, _BIAS_FIELD_SIGMA_MM)
        fine = fine.with_data(0.5 + np.arctan((fine.data - 1) / _TISSUE_SPREAD) / np.float32(np.pi))
        search = smooth_volume(coarse.with_data(np.minimum(coarse.data / 1.5, 1)), 3)
        images = {_SEARCH: search, _COARSE: smooth_volume(fine, 2, coarse.grid), _FINE: fine}
        return cls(images, smooth_volume(foreground, 2, coarse.grid), tissue_mask)

    def sample_points(self, level: _Level = _SEARCH) -> tuple[np.ndarray, np.ndarray]:
        """Return (4, n) homogeneous RAS points in and near the tissue, and their intensity bins."""
        rng, region = np.random.default_rng(0), smooth_volume(self.tissue_mask, 4).data > 0.1
        voxels = np.unravel_index(np.sort(rng.choice(np.flatnonzero(region), level.point_count)), region.shape)
        # Jittered, because interpolation's blur would bias the metric toward or against aligned grids.
        points = apply_affine(self.tissue_mask.grid.affine, voxels + rng.uniform(-0.5, 0.5, (3, level.point_count)))
        points = points[:, self.contains_points(points, level)]
        bins = (sample_volume(self.images[level], points) * (BIN_COUNT - 1)).astype(np.intp)
        return np.vstack([points, np.ones(len(bins))]).astype(np.float32), bins

    def contains_points(self, points: np.ndarray, level: _Level) -> np.ndarray:
        is_inside = is_in_field_of_view(self.images[_FINE].grid, points)
        return is_inside & (level.includes_outline or sample_volume(self.foreground_fraction, points) > 0.9)


@dataclass(frozen=True, eq=False)
class _Metric:
    """Mutual information between the fixed image's samples and `moving`, under rigid transforms about `center`."""

    points: np.ndarray
    bins: np.ndarray
    center: np.ndarray
    moving: ContrastPyramid
    level: _Level

    def optimize_parameters(self, initial: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the score and the parameters of a local optimum. Points outside the overlap lower the score."""
        metric = self._select_overlap(initial)
        if len(metric.bins) < _MIN_POINT_COUNT:
            return 0, initial
        result = minimize(metric._compute_cost, initial, method="L-BFGS-B", jac=True, options=_OPTIMIZER_OPTIONS)
        return -result.fun * (len(metric._select_overlap(result.x).bins) / self.level.point_count) ** 0.5, result.x

    def measure_peak(self, parameters: np.ndarray) -> float:
        """Return the mean loss of mutual information, in nats, under translations of `_PEAK_OFFSET_MM`."""
        metric = self._select_overlap(parameters)
        if len(metric.bins) < _MIN_POINT_COUNT:
            return 0
        offsets = _PEAK_OFFSET_MM * np.vstack([np.eye(3, 6), -np.eye(3, 6)])
        costs = [metric._compute_cost(parameters + offset)[0] for offset in offsets]
        return float(np.mean(costs)) - metric._compute_cost(parameters)[0]

    def select_points(self, is_selected: np.ndarray) -> Self:
        return replace(self, points=np.ascontiguousarray(self.points[:, is_selected]), bins=self.bins[is_selected])

    def _select_overlap(self, parameters: np.ndarray) -> Self:
        points = _build_affines(self.center, parameters[None])[0, :3] @ self.points
        return self.select_points(self.moving.contains_points(points, self.level))

    def _compute_cost(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        image, build_affines = self.moving.images[self.level], partial(_build_affines, self.center)
        value, gradient = evaluate_mutual_information(parameters, build_affines, image, self.points, self.bins)
        return -value, -gradient


def register_contrasts(fixed: ContrastPyramid, moving: ContrastPyramid) -> tuple[np.ndarray, float]:
    """Return the rigid 4x4 map from fixed to moving RAS points, and the height of its mutual information peak."""
    if fixed.tissue_mask.nonzero_ml > moving.tissue_mask.nonzero_ml:  # sample the slab or the skull-stripped image
        affine, peak = register_contrasts(moving, fixed)
        return np.linalg.inv(affine), peak
    center, identity, results = fixed.tissue_mask.centroid, np.zeros(6), []
    search, coarse, fine = (
        _Metric(*fixed.sample_points(level), center, moving, level) for level in (_SEARCH, _COARSE, _FINE)
    )
    depths = sample_volume(smooth_volume(fixed.tissue_mask, _DEPTH_SIGMA_MM), fine.points[:3])
    interior = fine.select_points(depths >= np.median(depths))  # any two skulls match somewhat
    translations = moving.tissue_mask.centroid - center + np.outer(_INITIAL_Z_OFFSETS_MM, [0, 0, 1])
    starts = [np.r_[shift, _RADIUS_MM * rotation] for rotation in _INITIAL_ROTATIONS for shift in translations]
    for batch in ([identity, starts[0]], starts[1:]):  # the header is nearly always close
        best_fits = nlargest(_CANDIDATE_COUNT, map(search.optimize_parameters, batch), key=itemgetter(0))
        candidates = [identity, *map(itemgetter(1), best_fits)]
        _, parameters = max(map(coarse.optimize_parameters, candidates), key=itemgetter(0))
        # The coarse level runs again, because its overlap was selected at the candidate's parameters.
        _, parameters = fine.optimize_parameters(coarse.optimize_parameters(parameters)[1])
        results.append((interior.measure_peak(parameters), parameters))
        if results[-1][0] > _EARLY_STOP_PEAK:
            break
    peak, parameters = max(results, key=itemgetter(0))
    return _build_affines(center, parameters[None])[0], peak


def _build_affines(center: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    affines = np.tile(np.eye(4), (len(parameters), 1, 1))
    affines[:, :3, :3] = Rotation.from_rotvec(parameters[:, 3:] / _RADIUS_MM).as_matrix()
    affines[:, :3, 3] = center + parameters[:, :3] - affines[:, :3, :3] @ center
    return affines
