"""The linear alignment of a subject's sessions."""

from dataclasses import dataclass

import numpy as np

from regpipe.core.grid import Grid
from regpipe.data.quality import QualityIssue


@dataclass(frozen=True, eq=False)
class LinearAlignment:
    """Where the sessions lie relative to the mean space.

    Attributes:
        grid: The grid of the mean space.
        affines: Per session, the 4x4 map from mean-space RAS points to the session's. They differ only rigidly,
            and by `Session.spacing_factors`.
        issues: Those that concern the series as a whole.
    """

    grid: Grid
    affines: list[np.ndarray]
    issues: tuple[QualityIssue, ...] = ()
