"""The cohort's maps of infiltration and log-Jacobian, in ICBM space. Each subject counts once."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from regpipe.core.grid import Grid
from regpipe.core.volume import Volume
from regpipe.growth.measure import Growth
from regpipe.io.icbm import get_cropped_grid

_SPACING_MM = 2
_DAYS_PER_YEAR = 365.25


def build_subject_maps(growths: Sequence[Growth]) -> dict[str, np.ndarray]:
    """One subject's contribution, from `growths` over disjoint intervals, all with maps, days and in ICBM space.

    `brain` is the first session's, `infiltration` is true where it occurred in any interval, and `log_jacobian` is
    summed over the intervals.
    """
    grid = _get_grid()
    brain, infiltration = np.zeros((2, *grid.shape), bool)
    log_jacobian = np.zeros(grid.shape, np.float32)
    for growth in growths:
        assert growth.model
        maps = growth.model.compute_maps(grid)
        assert maps.infiltration
        brain |= replace(growth.registration.scans[growth.first], grid=grid).warped_brain.data
        infiltration |= maps.infiltration.data > 0
        log_jacobian += maps.log_jacobian.data
    years = sum(growth.days or 0 for growth in growths) / _DAYS_PER_YEAR
    return {"brain": brain, "infiltration": infiltration, "log_jacobian": log_jacobian, "years": np.array(years)}


def combine_subject_maps(subjects: Iterable[dict[str, np.ndarray]]) -> dict[str, Volume]:
    """By name: the number of subjects whose brain covers each voxel, and means over those subjects."""
    grid = _get_grid()
    counts, sums = np.zeros(grid.shape, np.int32), np.zeros((3, *grid.shape))
    for maps in subjects:
        brain, log_jacobian = maps["brain"], maps["log_jacobian"]
        counts += brain
        sums += brain * np.array([maps["infiltration"], log_jacobian, log_jacobian / maps["years"]])
    means = (sums / np.maximum(counts, 1)).astype(np.float32)
    names = ("subject_count", "infiltration_frequency", "mean_log_jacobian", "mean_log_jacobian_per_year")
    return {name: Volume(data, grid) for name, data in zip(names, (counts, *means), strict=True)}


def _get_grid() -> Grid:
    return get_cropped_grid().with_spacing(_SPACING_MM)
