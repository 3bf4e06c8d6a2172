"""How much a registration changes the tumor's fraction of the brain."""

import numpy as np

from regpipe.core.affine import apply_affine
from regpipe.core.displacement import DisplacementField
from regpipe.core.resampling import warp_volume
from regpipe.core.volume import Volume
from regpipe.data.registration import RegisteredScan


def compute_stsr(first: RegisteredScan, last: RegisteredScan, tumor: Volume | None = None) -> float | None:
    """The square tumor size ratio, max(t, 1/t)^2: 1 if the tumor keeps its fraction of the brain.

    t is that fraction in `last`'s masks after warping them to `first`, over the fraction before. `tumor` lies on
    `last`'s image grid, and defaults to its tumor mask. None if that is empty, before or after warping.
    """
    tumor, brain = tumor or last.session.tumor_mask, last.session.normalized.brain_mask
    if not tumor or not tumor.nonzero_ml:
        return None
    # The first scan's affine is undone: it changes no fraction, and its field of view might crop the brain.
    first_to_last = DisplacementField.from_function(
        lambda points: last.to_mean(first.from_mean(apply_affine(first.affine, points))), last.to_mean.grid
    )
    tumor_count, brain_count = (
        np.count_nonzero(warp_volume(mask, first_to_last, last.grid).data) for mask in (tumor, brain)
    )
    if not tumor_count:
        return None
    ratio = float(tumor_count / brain_count / (tumor.nonzero_ml / brain.nonzero_ml))
    return max(ratio, 1 / ratio) ** 2
