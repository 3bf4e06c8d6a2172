"""Whether a subject's brain masks cover the same anatomy after rigid alignment."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from regpipe.core.affine import apply_affine
from regpipe.core.filters import smooth_volume
from regpipe.core.intensity import compute_foreground_mask
from regpipe.core.sampling import sample_on_grid
from regpipe.core.volume import Volume
from regpipe.data.session import Session
from regpipe.preprocessing.quality.series import CheckedSeries

_INSIDE, _OUTSIDE = 0.9, 0.1  # smoothed mask values about 3 mm from the boundary, where segmentations always differ
_MAX_MISMATCH_FRACTION = 0.007  # 10 ml of an adult's brain
_MIN_BLANK_ML = 10
_STRIDES = np.full(3, 2)


class BrainOverlap(NamedTuple):
    """One session's brain mask against the median of the other sessions' masks.

    Attributes:
        coverage: The fraction of that median which the mask covers.
        missing_ml: Well inside that median, and well outside the mask.
        excess_ml: Well inside the mask, and well outside all of at least two other masks.
        expected_ml: The volume of that median.
    """

    coverage: float
    missing_ml: float
    excess_ml: float
    expected_ml: float


def restrict_brain_to_image(session: Session) -> Session:
    """Remove from the brain mask what a padded image does not show, as when the mask was drawn on another contrast."""
    normal, image = (volume.subsample(_STRIDES) for volume in (session.normal_mask, session.image))
    is_blank = normal.with_data(normal.data & (image.data == 0))
    # The smoothing spares the thin rim that a generous mask has around a skull-stripped brain.
    if is_blank.nonzero_ml < _MIN_BLANK_ML or _measure_interior_ml(is_blank) < _MIN_BLANK_ML:
        return session
    is_missing = session.normal_mask.data & ~compute_foreground_mask(session.image).data
    if (missing_ml := session.image.with_data(is_missing).nonzero_ml) < _MIN_BLANK_ML:
        return session
    brain = session.masks["brain"]
    cause = f"its image is blank in {missing_ml:.0f} ml of its brain mask, which was cut accordingly"
    return replace(session, brain_mask=brain.with_data(brain.data & ~is_missing)).add_issue("brain_coverage", cause)


def check_brain_coverage(
    series: CheckedSeries, brain_fractions: Sequence[Volume], affines: Sequence[np.ndarray]
) -> None:
    """`brain_fractions` are the downsampled masks, and `affines` map a common space rigidly to each."""
    overlaps = _measure_overlaps(brain_fractions, affines)
    series.add_measurements("brain_coverage", (overlap.coverage for overlap in overlaps))
    series.add_measurements("missing_brain_ml", (overlap.missing_ml for overlap in overlaps))
    series.add_issues("brain_coverage", _find_mismatches(overlaps), "warning")


def _measure_overlaps(brain_fractions: Sequence[Volume], affines: Sequence[np.ndarray]) -> list[BrainOverlap]:
    pairs = list(zip(brain_fractions, affines, strict=True))
    corners = np.hstack([apply_affine(np.linalg.inv(affine), brain.grid.get_corners()) for brain, affine in pairs])
    grid = brain_fractions[0].grid.transform(np.linalg.inv(affines[0])).enclose_points(corners)
    masks = np.nan_to_num([sample_on_grid(brain, affine, grid) for brain, affine in pairs])
    masks, overlaps = masks[:, masks.max(axis=0) > _OUTSIDE], []
    for index, mask in enumerate(masks):
        others = np.delete(masks, index, axis=0)
        expected = np.median(others, axis=0)
        shared, total = float(np.minimum(mask, expected).sum()), float(expected.sum()) + 1e-9
        missing_count = np.count_nonzero((expected > _INSIDE) & (mask < _OUTSIDE))
        excess_count = np.count_nonzero((others.max(axis=0) < _OUTSIDE) & (mask > _INSIDE)) if len(others) > 1 else 0
        volumes = (float(count * grid.voxel_ml) for count in (missing_count, excess_count, total))
        overlaps.append(BrainOverlap(shared / total, *volumes))
    return overlaps


def _measure_interior_ml(mask: Volume) -> float:
    return mask.with_data(smooth_volume(mask, 2).data > _INSIDE).nonzero_ml


def _find_mismatches(overlaps: Sequence[BrainOverlap]) -> dict[int, str]:
    """The cause, by index, for each session whose brain mask lacks or adds a substantial region."""
    causes = {}
    for index, overlap in enumerate(overlaps):
        if overlap.missing_ml > _MAX_MISMATCH_FRACTION * overlap.expected_ml:
            causes[index] = (
                f"its brain mask covers {overlap.coverage:.0%} of the brain in the other scans, and lacks a region of "
                f"at least {overlap.missing_ml:.0f} ml; the field of view or the mask may cut the brain"
            )
        elif overlap.excess_ml > _MAX_MISMATCH_FRACTION * overlap.expected_ml:
            causes[index] = f"its brain mask has a region of at least {overlap.excess_ml:.0f} ml that no other mask has"
    return causes
