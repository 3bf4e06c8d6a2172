"""Consistency checks between a subject's sessions, and their rigid alignment in a common space."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from regpipe.core.affine import apply_affine, build_anchored_affine, find_nearest_rotation
from regpipe.core.grid import Grid
from regpipe.core.progress import report_progress
from regpipe.core.resampling import resample_volume
from regpipe.core.volume import find_bounding_box
from regpipe.data.alignment import LinearAlignment
from regpipe.data.options import Options
from regpipe.data.quality import QualityIssue
from regpipe.data.session import Session
from regpipe.io import icbm
from regpipe.preprocessing.quality.brain_coverage import check_brain_coverage
from regpipe.preprocessing.quality.brain_volume import find_volume_outliers
from regpipe.preprocessing.quality.consistency import find_inconsistent_sessions, find_unaligned_session
from regpipe.preprocessing.quality.duplicates import check_duplicates
from regpipe.preprocessing.quality.mirroring import check_mirroring
from regpipe.preprocessing.quality.order import check_label_order
from regpipe.preprocessing.quality.scale import correct_scales
from regpipe.preprocessing.quality.series import CheckedSeries
from regpipe.preprocessing.quality.tumor_mask import check_tumor_masks
from regpipe.preprocessing.rigid_alignment.groupwise import RigidAligner

_SIZE_MULTIPLE = 16  # so that each side is divisible by a U-Net's four poolings
_MAX_CROPPED_ML = 0.5
_NO_ANATOMY = QualityIssue(
    "anatomy", "The scans show next to no anatomy, so the deformation and the growth are unreliable"
)


def align_sessions(sessions: Sequence[Session], options: Options) -> tuple[list[Session], LinearAlignment | None]:
    """Check preprocessed sessions, in date order, against each other, and align those that pass.

    Without `options.screening`, a session that can be aligned is kept even if it fails one of `SCREENING_CHECKS`.

    Returns:
        Every session with its quality issues, measurements and `spacing_factors`, and the alignment of those without
        an error; None if under two remain.
    """
    report_progress("Aligning rigidly")
    series, alignment = CheckedSeries(sessions, options.screening), None
    check_label_order(series)
    while not alignment and len(series.select_usable()) > 1:
        alignment = _try_alignment(series)
    return series.sessions, alignment


def _try_alignment(series: CheckedSeries) -> LinearAlignment | None:
    """None as soon as a check excludes or rescales a session, because the other sessions' results depend on it."""
    sessions = [session.calibrated for session in series.usable]
    series.add_measurements("brain_ml", (session.normalized.brain_mask.nonzero_ml for session in sessions))
    if series.add_issues("brain_volume", find_volume_outliers(sessions)):
        return None
    aligner = RigidAligner(sessions, _get_template_affines(sessions))
    if aligner.has_anatomy and _check_pairs(series, sessions, aligner):
        return None
    rigid_affines, correlations = aligner.align_group()
    series.add_measurements("correlation", correlations)
    if aligner.has_anatomy and (
        series.add_issues("alignment", find_unaligned_session(correlations))
        or check_duplicates(series, rigid_affines)
        or check_tumor_masks(series, sessions, rigid_affines)
    ):
        return None
    check_brain_coverage(series, [scan.brain_fraction for scan in aligner.scans], rigid_affines)

    grid, affines = _build_mean_space(sessions, rigid_affines)
    affines = [np.linalg.solve(s.calibration_affine, affine) for s, affine in zip(series.usable, affines, strict=True)]
    return LinearAlignment(grid, affines, () if aligner.has_anatomy else (_NO_ANATOMY,))


def _check_pairs(series: CheckedSeries, sessions: Sequence[Session], aligner: RigidAligner) -> bool:
    """The specific checks come first, because a mirrored or rescaled session may also fail the general one."""
    series.add_measurements("correlation", aligner.reference_correlations)
    return (
        check_mirroring(series, aligner)
        or correct_scales(series, sessions, aligner)
        or series.add_issues("consistency", find_inconsistent_sessions(aligner))
    )


def _build_mean_space(sessions: Sequence[Session], rigid_affines: list[np.ndarray]) -> tuple[Grid, list[np.ndarray]]:
    """Return the grid and affines of the ICBM space, or for a prepared series, of its own grid at its mean position.

    The successful template fits are averaged. Used individually, their scales would hide growth and atrophy. Without
    any, the template's grid is only centered on the brains.
    """
    has_template_grid = sessions[0].template_affine is not None
    grid = icbm.get_cropped_grid() if has_template_grid else sessions[0].image.grid.remove_shear()
    pairs = zip(rigid_affines, _get_template_affines(sessions), strict=True)
    estimates = [np.linalg.inv(rigid) @ template for rigid, template in pairs]
    fitted = list(compress(estimates, (session.has_template_fit for session in sessions)))
    to_common = _average_affines(fitted or estimates, grid.get_corners().mean(axis=1))
    affines = [rigid @ to_common for rigid in rigid_affines]
    return _enlarge_grid(grid, sessions, affines) if has_template_grid else grid, affines


def _get_template_affines(sessions: Sequence[Session]) -> list[np.ndarray]:
    return [np.eye(4) if session.template_affine is None else session.template_affine for session in sessions]


def _average_affines(affines: list[np.ndarray], center: np.ndarray) -> np.ndarray:
    """Rotations and stretches are averaged separately, because the mean of rotated matrices shrinks."""
    rotations = [find_nearest_rotation(affine[:3, :3]) for affine in affines]
    stretch = np.mean(
        [rotation.T @ affine[:3, :3] for rotation, affine in zip(rotations, affines, strict=True)], axis=0
    )
    target = np.mean([apply_affine(affine, center) for affine in affines], axis=0)
    return build_anchored_affine(find_nearest_rotation(np.mean(rotations, axis=0)) @ stretch, center, target)


def _enlarge_grid(grid: Grid, sessions: Sequence[Session], affines: list[np.ndarray]) -> Grid:
    """Extend `grid` on each side where it would crop a brain."""
    start, stop = np.zeros(3, int), np.array(grid.shape)
    for session, affine in zip(sessions, affines, strict=True):
        brain = session.normalized.brain_mask
        full_grid = grid.enclose_points(brain.grid.transform(np.linalg.inv(affine)).get_corners())
        full_brain = resample_volume(brain, full_grid, affine)
        if full_brain.nonzero_ml - resample_volume(brain, grid, affine).nonzero_ml > _MAX_CROPPED_ML:
            corners = full_grid.crop(find_bounding_box(full_brain.data)).get_corners()
            indices = apply_affine(grid.inverse, corners).round().astype(int)
            start, stop = np.minimum(start, indices.min(axis=1)), np.maximum(stop, indices.max(axis=1) + 1)
    padding = -(stop - start) % _SIZE_MULTIPLE
    return grid.crop(tuple(map(slice, start - padding // 2, stop + (padding + 1) // 2)))
