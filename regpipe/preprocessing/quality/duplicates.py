"""Whether two sessions hold the same acquisition: the same voxels, up to their order, a linear map and rounding."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from regpipe.core.affine import apply_affine
from regpipe.data.session import Session
from regpipe.preprocessing.quality.series import CheckedSeries

_MAX_RESIDUAL = 0.08  # in standard deviations of the brain's intensities; 8-bit rounding reaches about 0.04
_MAX_LATTICE_ERROR = 0.05  # voxels per voxel
_STRIDES = (6, 1)  # the sparse pass rejects almost every pair
_MIN_OVERLAP_FRACTION = 0.5
_MAX_MOTION_MM = 0.5


def check_duplicates(series: CheckedSeries, affines: Sequence[np.ndarray]) -> bool:
    """Add an issue to each copy of an earlier session, and return whether one is excluded.

    A copy at another position, as in a test of the registration, gets only a warning. `affines` map a common space to
    each session.
    """
    sessions, is_excluded = series.usable, False
    for first, later in combinations(range(len(sessions)), 2):
        affine = affines[later] @ np.linalg.inv(affines[first])
        if _is_duplicate(sessions[first].calibrated, sessions[later].calibrated, affine):
            corners = sessions[first].normalized.image.grid.get_corners()
            is_moved = abs(apply_affine(affine, corners) - corners).max() > _MAX_MOTION_MM
            cause = f"has the same voxel values as {series.names[first]}, including the noise, so it is a copy"
            if is_moved:
                series.add_issues("moved_duplicate", {later: cause}, "warning")
            else:
                is_excluded |= series.add_issues("duplicate", {later: cause})
    return is_excluded


def _is_duplicate(first: Session, later: Session, affine: np.ndarray) -> bool:
    assert first.brain_mask
    assert later.brain_mask
    to_later = later.image.grid.inverse @ affine @ first.image.grid.affine
    permutation = np.rint(to_later[:3, :3]).astype(int)
    if abs(to_later[:3, :3] - permutation).max() > _MAX_LATTICE_ERROR:
        return False
    center = np.array(first.image.grid.shape) // 2
    offset = np.rint(apply_affine(to_later, center) - permutation @ center).astype(int)
    for stride in _STRIDES:
        indices = stride * np.array(np.nonzero(first.brain_mask.data[::stride, ::stride, ::stride]))
        later_indices = permutation @ indices + offset[:, None]
        is_shared = ((later_indices >= 0) & (later_indices < np.array(later.image.grid.shape)[:, None])).all(axis=0)
        is_shared[is_shared] = later.brain_mask.data[tuple(later_indices[:, is_shared])]
        if is_shared.sum() <= _MIN_OVERLAP_FRACTION * len(is_shared):
            return False
        values = first.image.data[tuple(indices[:, is_shared])], later.image.data[tuple(later_indices[:, is_shared])]
        first_scores, later_scores = ((part - part.mean()) / (part.std() or 1) for part in values)
        if abs(first_scores - later_scores).max() > _MAX_RESIDUAL:
            return False
    return True
