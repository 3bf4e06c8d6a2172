"""Whether the brain masks of a subject's sessions have consistent volumes."""

from collections.abc import Sequence

import numpy as np

from regpipe.core.threads import parallel_map
from regpipe.data.session import Session

_MIN_VOLUME_FRACTION = 0.2
_MAX_VOLUME_RATIO = 1.5
_WHOLE_BRAIN_ML = (800, 2200)


def find_volume_outliers(sessions: Sequence[Session]) -> dict[int, str]:
    """Return the cause, by index, for each brain that is far too large or small. A slab may cover part of a brain."""
    volumes, outliers = parallel_map(lambda session: session.normalized.brain_mask.nonzero_ml, sessions), {}
    for index, ml in enumerate(volumes):
        median = np.median(volumes[:index] + volumes[index + 1 :] or ml)
        is_minority = len(volumes) > 2 and median < _MIN_VOLUME_FRACTION * ml and ml < _WHOLE_BRAIN_ML[0]
        if is_minority or ml > max(_WHOLE_BRAIN_ML[1], _MAX_VOLUME_RATIO * median):
            outliers[index] = f"has {ml:.0f} ml of brain; the other scans have a median of {median:.0f} ml"
    largest_ml = max(ml for index, ml in enumerate(volumes) if index not in outliers)
    return outliers | {
        index: f"has {ml:.0f} ml of brain; another scan has {largest_ml:.0f} ml"
        for index, ml in enumerate(volumes)
        if ml < _MIN_VOLUME_FRACTION * largest_ml
    }
