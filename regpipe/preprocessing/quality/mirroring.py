"""Whether a session is a mirror image of the others, through flipped voxels or a flipped axis in its header."""

import numpy as np

from regpipe.core.affine import build_anchored_affine
from regpipe.core.threads import parallel_map
from regpipe.preprocessing.quality.series import CheckedSeries
from regpipe.preprocessing.rigid_alignment.downsampling import DownsampledScan
from regpipe.preprocessing.rigid_alignment.groupwise import RigidAligner
from regpipe.preprocessing.rigid_alignment.search import HIGH_CORRELATION, refine_rigid

_MAX_MIRROR_CORRELATION = 0.92  # that of a brain with its own mirror image, even if it is the symmetric template's
_MAX_SEARCH_CORRELATION = 0.8  # above it, the direct alignment is a reliable initialization
_MIN_CORRELATION_GAIN = 0.025
_MAX_ITERATIONS = 8


def check_mirroring(series: CheckedSeries, aligner: RigidAligner) -> bool:
    """Returns whether a session is excluded."""
    gains = _measure_mirror_gains(aligner)
    series.add_measurements("mirror_correlation_gain", gains)
    return series.add_issues("mirrored", _find_mirrored_sessions(gains, len(aligner.scans)))


def _measure_mirror_gains(aligner: RigidAligner) -> dict[int, float]:
    """By index, how much mirroring raises the correlation with the reference session.

    A session is omitted if it matches too well to be mirrored, or if its mirror image does not match either.
    """

    def measure_gain(index: int) -> float | None:
        affine, correlation = aligner.register_pair(aligner.reference_index, index)
        if correlation > _MAX_MIRROR_CORRELATION:
            return None
        fixed, moving = aligner.scans[aligner.reference_index], aligner.scans[index]
        left_right_axis = int(abs(fixed.texture.grid.affine[0, :3]).argmax())
        starts = [affine @ _build_reflection(fixed, left_right_axis)]
        if correlation <= _MAX_SEARCH_CORRELATION:
            centered = build_anchored_affine(np.eye(3), fixed.centroid, moving.centroid)
            starts += [_build_reflection(moving, axis) @ centered for axis in range(3)]
        mirrored = max(_register_from(fixed, moving, start) for start in starts)
        return mirrored - correlation if max(mirrored, correlation) > HIGH_CORRELATION else None

    indices = [index for index in range(len(aligner.scans)) if index != aligner.reference_index]
    gains = zip(indices, parallel_map(measure_gain, indices), strict=True)
    return {index: gain for index, gain in gains if gain is not None}


def _find_mirrored_sessions(gains: dict[int, float], session_count: int) -> dict[int, str]:
    """The cause, by index, for each session whose handedness is in the minority; without a majority, for all."""
    mirrored = {index for index, gain in gains.items() if gain > _MIN_CORRELATION_GAIN}
    hint = "check the orientation in the header and the order of the voxels"
    if 2 * len(mirrored) == session_count:
        cause = f"is a mirror image of another scan, and no majority shows which is flipped; {hint}"
        return dict.fromkeys(range(session_count), cause)
    minority = mirrored if 2 * len(mirrored) < session_count else set(range(session_count)) - mirrored
    return dict.fromkeys(sorted(minority), f"is a mirror image of the subject's other scans; {hint}")


def _build_reflection(scan: DownsampledScan, axis: int) -> np.ndarray:
    """The 4x4 map of RAS points that reverses an array axis about the brain's centroid."""
    normal = scan.texture.grid.affine[:3, axis] / scan.texture.grid.spacing[axis]
    return build_anchored_affine(np.eye(3) - 2 * np.outer(normal, normal), scan.centroid, scan.centroid)


def _register_from(fixed: DownsampledScan, moving: DownsampledScan, start: np.ndarray) -> float:
    """The correlation after a rigid refinement of `start`, which keeps its handedness."""
    affines, grid = [np.eye(4), start], fixed.search_grid
    affines, _ = refine_rigid([fixed.outline, moving.outline], affines, grid, 1e-5, _MAX_ITERATIONS)
    return float(refine_rigid([fixed.texture, moving.texture], affines, grid, max_iterations=_MAX_ITERATIONS)[1][0])
