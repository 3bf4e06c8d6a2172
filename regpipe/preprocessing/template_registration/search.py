"""Multi-start affine registration of the ICBM template to a scan, by mutual information.

The metric samples the template's brain and a dark margin around it. It therefore suits both a skull-stripped image,
whose margin is empty, and a whole head, whose margin is CSF and bone.
"""

from dataclasses import dataclass
from functools import cache
from heapq import nlargest
from itertools import product

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation

from regpipe.core.affine import apply_affine
from regpipe.core.filters import smooth_volume
from regpipe.core.grid import Grid
from regpipe.core.intensity import estimate_tissue_intensity
from regpipe.core.resampling import resample_volume
from regpipe.core.sampling import is_in_field_of_view, sample_volume
from regpipe.core.volume import Volume
from regpipe.io import icbm
from regpipe.preprocessing.mutual_information import evaluate_mutual_information
from regpipe.preprocessing.template_registration.parameters import (
    BOUNDS,
    REGULARIZER,
    SCALE_AND_SHEAR,
    build_parameters,
    build_template_affine,
    build_template_affines,
    compute_rotation_degrees,
)

_HEAD_HEIGHT_MM = 150  # from the vertex to below the cerebellum
_CAPTURE_RANGE_MM = 20
_BIN_COUNT, _FIRST_TISSUE_BIN = 16, 10
_MIN_POINT_COUNT = 200
MIN_TEMPLATE_DICE = 0.8
_INITIAL_ROTATIONS = [(x, 0, 0) for x in (0, -30, 30)] + [(0, y, z) for y, z in product((-20, 20), repeat=2)]
_INITIAL_SCALES = (1.08, 1, 0.9, 0.8)
_CANDIDATES_PER_SCALE = 2


@dataclass(frozen=True)
class _Level:
    spacing_mm: float
    point_count: int
    max_iterations: int
    regularization_weight: float  # nats per squared unit of scale or shear
    is_rigid: bool = False


_SEARCH = _Level(4, 3_000, 15, 0, is_rigid=True)
_COARSE = _Level(3, 8_000, 30, 5e-4)
_FINE = _Level(1.5, 50_000, 40, 5e-5)


@dataclass(frozen=True, eq=False)
class TemplateFit:
    """The result of registering the template to a scan.

    Attributes:
        mutual_information: In nats, less the regularizer's penalty.
        coverage: The fraction of the template's sample points that were compared.
        tissue_fraction: The fraction of the template's tissue that is not dark in the scan.
    """

    parameters: np.ndarray
    mutual_information: float
    coverage: float
    tissue_fraction: float

    @property
    def affine(self) -> np.ndarray:
        """The 4x4 map from ICBM RAS points to the scan's."""
        return build_template_affine(self.parameters)

    @property
    def rotation_degrees(self) -> float:
        return compute_rotation_degrees(self.parameters)

    @property
    def is_at_bound(self) -> bool:
        return bool((abs(self.parameters) >= BOUNDS).any())


def register_template(image: Volume, tumor_mask: Volume | None = None, *, trust_header: bool = True) -> TemplateFit:
    """Register the template without an initial transform.

    Args:
        image: A head or a skull-stripped brain of any contrast, with 0 for no signal.
        tumor_mask: Voxels to exclude, on the same grid.
        trust_header: If False, the search also starts from all 24 rotations that permute the axes.
    """
    search, coarse = _Metric(image, tumor_mask, _SEARCH), _Metric(image, tumor_mask, _COARSE)
    center = _estimate_head_center(search.image)
    # Candidates are selected per scale: while the skull is blurred, the scalp can outscore the brain's edge.
    starts = list(product([center, *(center + _list_slab_offsets(image.grid))], _INITIAL_ROTATIONS))
    batches = [[build_parameters(point, angles, scale) for point, angles in starts] for scale in _INITIAL_SCALES]
    if not trust_header:
        rotations = Rotation.create_group("O").as_rotvec(degrees=True)
        batches.append([build_parameters(center, angles) for angles in rotations])
    fits = [
        coarse.optimize_parameters(candidate.parameters)
        for batch in batches
        for candidate in nlargest(_CANDIDATES_PER_SCALE, map(search.optimize_parameters, batch), key=_score_fit)
    ]
    return refine_template_fit(max(fits, key=_score_fit), image, tumor_mask)


def refine_template_fit(fit: TemplateFit, image: Volume, tumor_mask: Volume | None = None) -> TemplateFit:
    """Optimize locally from `fit`. The other arguments are those of `register_template`."""
    for level in (_COARSE, _FINE):
        fit = _Metric(image, tumor_mask, level).optimize_parameters(fit.parameters)
    return fit


def resample_template_brain(grid: Grid, template_affine: np.ndarray) -> Volume:
    """Resample the template's brain mask to `grid`. `template_affine` maps ICBM RAS points to the grid's."""
    return resample_volume(icbm.load_brain_mask(), grid, np.linalg.inv(template_affine))


def is_template_fit_plausible(brain_mask: Volume, template_affine: np.ndarray) -> bool:
    return compute_template_dice(brain_mask, template_affine) >= MIN_TEMPLATE_DICE


def compute_template_dice(brain_mask: Volume, template_affine: np.ndarray) -> float:
    """The Dice of the template's brain and `brain_mask`, in the field of view."""
    template_mask = resample_template_brain(brain_mask.grid, template_affine)
    overlap_ml = brain_mask.with_data(template_mask.data & brain_mask.data).nonzero_ml
    return 2 * overlap_ml / (template_mask.nonzero_ml + brain_mask.nonzero_ml)


def _score_fit(fit: TemplateFit) -> float:
    """Mutual information alone favors fits that move bad points out of view, or take the scalp for the brain's edge."""
    return fit.mutual_information * fit.coverage**0.5 * fit.tissue_fraction**6


def _estimate_head_center(image: Volume) -> np.ndarray:
    """The centroid of the head's upper part in RAS mm, which excludes the neck."""
    points = apply_affine(image.grid.affine, np.nonzero(image.data >= image.data.mean(dtype=float)))
    return points[:, points[2] > np.percentile(points[2], 99.9) - _HEAD_HEIGHT_MM].mean(axis=1)


def _list_slab_offsets(grid: Grid) -> np.ndarray:
    """(n, 3) RAS offsets from a slab's center to the brain's, if the slab lies at either end of the brain."""
    extents = np.array(grid.shape) * grid.spacing
    axis = np.argmin(extents)
    distance = (_HEAD_HEIGHT_MM - extents[axis]) / 2
    normal = grid.affine[:3, axis] / grid.spacing[axis]
    return np.outer((-distance, distance) if distance > _CAPTURE_RANGE_MM else (), normal)


@cache
def _sample_template(level: _Level) -> tuple[np.ndarray, np.ndarray]:
    """(4, n) homogeneous RAS points in and around the template's brain, and their T1 intensity bins."""
    grid = icbm.load_t1().grid.with_spacing(2)
    region = np.flatnonzero(smooth_volume(icbm.load_brain_mask(), 4, grid).data > 0.1)
    indices = np.sort(np.random.default_rng(0).choice(region, level.point_count, replace=False))
    intensities = smooth_volume(icbm.load_t1(), level.spacing_mm / 2, grid).data.ravel()[indices]
    points = apply_affine(grid.affine, np.unravel_index(indices, grid.shape))
    return np.vstack([points, np.ones(level.point_count)]), (intensities * _BIN_COUNT).astype(np.intp)


class _Metric:
    """Regularized mutual information at one level. `image` is the scan at that level, from 0 to 1."""

    def __init__(self, image: Volume, tumor_mask: Volume | None, level: _Level) -> None:
        grid = image.grid.with_spacing(level.spacing_mm)
        sigma_mm = np.maximum(level.spacing_mm * 0.7, image.grid.spacing / 2)
        values = image.data * ~tumor_mask.data if tumor_mask else image.data
        maximum = 1.5 * estimate_tissue_intensity(values)  # fat and lesions would occupy most of the bins
        self.image = smooth_volume(image.with_data(np.minimum(values / maximum, 1)), sigma_mm, grid)
        self._level, self._tumor_fraction = level, tumor_mask and smooth_volume(tumor_mask, sigma_mm, grid)
        if self._tumor_fraction:
            self.image = Volume(np.minimum(self.image.data / np.maximum(1 - self._tumor_fraction.data, 1e-3), 1), grid)

    def optimize_parameters(self, initial: np.ndarray) -> TemplateFit:
        """Find a local optimum. The sample points are selected once, so that the cost stays smooth."""
        points, bins = _sample_template(self._level)
        is_valid = self._find_valid_points(initial, points)
        if is_valid.sum() < _MIN_POINT_COUNT:
            return TemplateFit(initial, 0, 0, 0)
        bounds = np.c_[-BOUNDS, BOUNDS]
        if self._level.is_rigid:
            bounds[SCALE_AND_SHEAR] = initial[SCALE_AND_SHEAR, None]
        samples = np.ascontiguousarray(points[:, is_valid], np.float32), bins[is_valid]
        options = {"maxiter": self._level.max_iterations, "ftol": 1e-6}
        result = minimize(self._compute_cost, initial, samples, "L-BFGS-B", jac=True, bounds=bounds, options=options)
        is_valid = self._find_valid_points(result.x, points)
        tissue_points = build_template_affine(result.x)[:3] @ points[:, is_valid & (bins >= _FIRST_TISSUE_BIN)]
        intensities = sample_volume(self.image, tissue_points)
        tissue_fraction = np.mean(intensities > 0.6 * np.median(intensities)) if intensities.size else 0
        return TemplateFit(result.x, -result.fun, float(is_valid.mean()), float(tissue_fraction))

    def _find_valid_points(self, parameters: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Whether each point maps inside the field of view and outside the tumor."""
        transformed = build_template_affine(parameters)[:3] @ points
        is_valid = is_in_field_of_view(self.image.grid, transformed)
        return is_valid & (sample_volume(self._tumor_fraction, transformed) < 0.1) if self._tumor_fraction else is_valid

    def _compute_cost(self, parameters: np.ndarray, points: np.ndarray, bins: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = evaluate_mutual_information(parameters, build_template_affines, self.image, points, bins)
        penalty_half_gradient = self._level.regularization_weight * REGULARIZER @ parameters
        return parameters @ penalty_half_gradient - value, 2 * penalty_half_gradient - gradient
