"""Whether a session's header has a wrong voxel size or slice gap, and the factors that correct it.

A wrong header scales the brain mask, the edges around the brain and the cortex alike, so they must agree. A
different segmentation changes only the mask, atrophy does not change the skull, and mass effect moves only the cortex.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from regpipe.core.filters import smooth_volume
from regpipe.core.kernels.backend import get_numpy_backend
from regpipe.core.local_contrast import compute_local_contrast
from regpipe.core.volume import Volume
from regpipe.data.session import Session
from regpipe.preprocessing.quality.series import CheckedSeries
from regpipe.preprocessing.rigid_alignment.groupwise import RigidAligner
from regpipe.preprocessing.rigid_alignment.search import HIGH_CORRELATION, refine_rigid
from regpipe.preprocessing.rigid_alignment.surface_fit import SurfaceFit, fit_surface_scales

_MIN_LOG_SCALES = {1: 0.03, 2: 0.035, 3: 0.0155}  # by the number of axes; valid scans differ by up to 2.7% along one
_MIN_SCALE_TO_RESIDUAL = 2.3  # along one axis; real change also deforms the surface in ways that no scale explains
_MIN_AGREEMENT = 0.55  # the scale of the edges and of the cortex, over that of the mask
_LARGE_LOG_SCALE = 0.04  # from here on, a missing slab can fit the surface as well
_MIN_BRAIN_ML = 700  # a slab has too little surface that the skull constrains
_MAX_PAIR_LOG_VOLUME = 0.1  # the error in all volumes, if the wrong one of two headers is trusted
_MIN_STRIPPED_FRACTION = 0.7  # of the voxels around the brain that have one value
_HINT = "check the voxel size and slice gap in the headers"
_AXIS_SUBSETS = np.array(list(product((0, 1), repeat=3))[1:])


@dataclass(frozen=True)
class ScaleEstimate:
    """A session against the reference, along the array axes that best explain the difference between their surfaces.

    Attributes:
        axes: 1 for each such axis, and 0 for the others.
        log_scale: Positive if the session is larger.
        is_error: Whether the header is wrong.
    """

    axes: np.ndarray
    log_scale: float
    is_error: bool

    @property
    def spacing_factors(self) -> tuple[float, ...]:
        return tuple(np.exp(-self.log_scale * self.axes).tolist())


def correct_scales(series: CheckedSeries, sessions: Sequence[Session], aligner: RigidAligner) -> bool:
    """Set each session's `spacing_factors` at most once. Returns whether a session has changed or is excluded."""
    estimates = _estimate_scales(sessions, aligner)
    estimates = {index: e for index, e in estimates.items() if series.usable[index].calibrated is series.usable[index]}
    series.add_measurements("relative_scale", {index: np.exp(e.log_scale) for index, e in estimates.items()})
    errors = {index: estimate for index, estimate in estimates.items() if estimate.is_error}
    for index, estimate in errors.items():
        if len(sessions) == 2 and abs(estimate.log_scale) * estimate.axes.sum() > _MAX_PAIR_LOG_VOLUME:
            cause = (
                f"the head's size along {_describe_axes(estimate)} differs by {abs(estimate.log_scale):.0%} between "
                f"the two scans, and no majority shows which is wrong; {_HINT}"
            )
            if series.add_issues("scale", dict.fromkeys((0, 1), cause)):
                return True
        series.set_spacing_factors(index, estimate.spacing_factors)
        cause = (
            f"its voxel size along {_describe_axes(estimate)} was multiplied by {np.exp(-estimate.log_scale):.3f}, so "
            f"that the head has the same size as in the {'other scans' if sessions[2:] else 'first scan'}; {_HINT}"
        )
        series.add_issues("rescaled", {index: cause}, "warning")
    return bool(errors)


def _estimate_scales(sessions: Sequence[Session], aligner: RigidAligner) -> dict[int, ScaleEstimate]:
    """By index, against the session of median brain volume; of two such sessions, the earlier is the reference."""
    order = np.argsort([session.normalized.brain_mask.nonzero_ml for session in sessions], kind="stable")
    reference = int(min(order[(len(order) - 1) // 2], order[len(order) // 2]))
    brain = aligner.scans[reference].brain_fraction
    if sessions[reference].normalized.brain_mask.nonzero_ml < _MIN_BRAIN_ML:
        return {}
    depth = smooth_volume(brain, 2 * brain.grid.spacing).data
    indices = (index for index in range(len(sessions)) if index != reference)
    estimates = {index: _estimate_scale(sessions, aligner, depth, reference, index) for index in indices}
    return {index: estimate for index, estimate in estimates.items() if estimate}


def _describe_axes(estimate: ScaleEstimate) -> str:
    names = [name for name, is_scaled in zip("ijk", estimate.axes[::-1], strict=True) if is_scaled]
    return "all axes" if len(names) == 3 else f"voxel {'axes' if names[1:] else 'axis'} {' and '.join(names)}"


def _estimate_scale(
    sessions: Sequence[Session], aligner: RigidAligner, depth: np.ndarray, reference: int, index: int
) -> ScaleEstimate | None:
    fixed, moving = aligner.scans[reference], aligner.scans[index]
    rigid = SurfaceFit(aligner.get_initial_affine(reference, index), np.zeros(3), 0)
    is_boundary = abs(fixed.brain_fraction.data - 0.5) < 0.4
    if not (mask_fit := fit_surface_scales(fixed.brain_fraction, moving.brain_fraction, depth, is_boundary, rigid)):
        return None
    best = max(_AXIS_SUBSETS, key=lambda axes: (axes @ mask_fit.log_scales) ** 2 / axes.sum())
    uncorrected = ScaleEstimate(best, mask_fit.average_log_scale(best), is_error=False)
    # A scanner's own distortion can make a uniform error look like one along fewer axes.
    if not (subsets := [axes for axes in (best, np.ones(3, int)) if _exceeds_noise(mask_fit, axes)]):
        return uncorrected

    fixed_edges, moving_edges = (_compute_edges(sessions[i], aligner.scans[i].texture) for i in (reference, index))
    edge_fit = fit_surface_scales(fixed_edges, moving_edges, depth, (depth > 0.15) & (depth < 0.6), mask_fit)
    fits = [mask_fit, edge_fit]
    if _is_skull_stripped(sessions[reference]) or _is_skull_stripped(sessions[index]):  # the edge is then a mask's
        fits.append(fit_surface_scales(fixed.texture, moving.texture, depth, depth < 0.9, mask_fit))
    if not all(fits):
        return uncorrected
    before, after = (
        refine_rigid([fixed.texture, moving.texture], [np.eye(4), fit.affine], fixed.search_grid)[1][0]
        for fit in (rigid, mask_fit)
    )
    if after < HIGH_CORRELATION or (abs(uncorrected.log_scale) > _LARGE_LOG_SCALE and after <= before):
        return uncorrected
    for axes in subsets:
        log_scales = np.array([fit.average_log_scale(axes) for fit in fits if fit])
        median = float(np.median(log_scales))
        if abs(median) > _MIN_LOG_SCALES[axes.sum()] and (log_scales / log_scales[0]).min() > _MIN_AGREEMENT:
            return ScaleEstimate(axes, median, is_error=True)
    return uncorrected


def _exceeds_noise(fit: SurfaceFit, axes: np.ndarray) -> bool:
    noise = _MIN_SCALE_TO_RESIDUAL * fit.relative_residual / np.sqrt(axes.sum())
    return bool(abs(fit.average_log_scale(axes)) > max(0.9 * _MIN_LOG_SCALES[axes.sum()], noise))


def _is_skull_stripped(session: Session) -> bool:
    scan = session.normalized
    background = scan.image.data[::2, ::2, ::2][~scan.brain_mask.data[::2, ::2, ::2]]
    return not background.size or bool(np.mean(background == np.median(background)) > _MIN_STRIPPED_FRACTION)


def _compute_edges(session: Session, texture: Volume) -> Volume:
    """Unmasked local contrast on the grid of `texture`. It shows the skull, unless the image is skull-stripped."""
    image, grid = session.normalized.image, texture.grid
    means = smooth_volume(image.with_data(np.minimum(image.data, 1)), grid.spacing / 2, grid).data
    contrast = compute_local_contrast(get_numpy_backend(), means, np.ones_like(means), grid, 2 * grid.spacing[0], 0.2)
    return Volume(contrast, grid)
