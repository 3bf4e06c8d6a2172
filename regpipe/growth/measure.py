"""The growth between the sessions of a registered series."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

from regpipe.core.threads import parallel_map
from regpipe.core.volume import Volume
from regpipe.data.quality import QualityIssue
from regpipe.data.registration import Registration
from regpipe.growth.adjustment import Estimate, fit_added_volumes, list_pairs
from regpipe.growth.cavity import NewFluid, measure_new_fluid
from regpipe.growth.csf import CsfFractions, compute_csf_volumes_ml, estimate_csf
from regpipe.growth.expansion import Expansion, measure_expansion
from regpipe.growth.flags import INVALIDATED_FIGURES, find_issues, list_measurable_indices
from regpipe.growth.lesion import fit_lesion_model
from regpipe.growth.maps import GrowthModel
from regpipe.growth.midline import Plane, find_midline
from regpipe.growth.resampled_scan import ResampledScan, build_coarse_grid
from regpipe.growth.shift import BANDS_MM, sample_displacements
from regpipe.growth.uncertainty import Z_95

FIGURES_WITH_INTERVALS = ("expansion_ml", "net_infiltration_ml", "midline_shift_mm")

_DAYS_PER_YEAR = 365.25
_OUTLINE_ERROR_MM = 0.2  # the standard error of a tumor mask's boundary, averaged over its surface

type Pair = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Growth:
    """One later session against the first, in ml and mm of the subject's space. What cannot be measured is None.

    change = expansion + infiltration - regression. The propagated tumor is the first tumor's tissue, displaced.
    Each `*_low_*` and `*_high_*` pair is the 95% interval of a figure.

    Attributes:
        first: An index into `registration.scans`, like `later`.
        first_tumor_ml: The mask with its holes filled, like `tumor_ml` at the later session.
        expansion_ml: The propagated tumor's change in volume, and the mass effect of any new lesion.
        infiltration_ml: Later tumor outside the propagated tumor.
        regression_ml: Propagated tumor that is tumor no longer.
        net_infiltration_ml: Infiltration minus regression, in which the noise of the masks' boundaries cancels.
        swelling_ml: The volume that the tissue around the tumor has gained, as by edema. It is not in `expansion_ml`.
        displaced_ml: Normal-appearing tissue that is displaced by more than 2 mm relative to the skull.
        shifts_mm: The mean magnitude of that displacement in each of `BANDS_MM` from the tumor.
        midline_shift_mm: The midline's largest displacement since the first session, positive to the subject's right.
        csf_change_ml: In the ventricles and deep sulci.
        csf_source: How CSF was identified: "labels" or "dark fluid".
        model: Computes the maps. None if a flag invalidates expansion, infiltration and regression.
        issues: Those that affect this pair of sessions. The figures that they invalidate are None.
    """

    registration: Registration = field(repr=False)
    first: int
    later: int
    days: float | None
    first_tumor_ml: float | None
    tumor_ml: float | None = None
    change_ml: float | None = None
    expansion_ml: float | None = None
    expansion_low_ml: float | None = None
    expansion_high_ml: float | None = None
    infiltration_ml: float | None = None
    regression_ml: float | None = None
    net_infiltration_ml: float | None = None
    net_infiltration_low_ml: float | None = None
    net_infiltration_high_ml: float | None = None
    swelling_ml: float | None = None
    displaced_ml: float | None = None
    shifts_mm: tuple[float | None, ...] = (None,) * len(BANDS_MM)
    midline_shift_mm: float | None = None
    midline_shift_low_mm: float | None = None
    midline_shift_high_mm: float | None = None
    csf_change_ml: float | None = None
    csf_source: str | None = None
    model: GrowthModel | None = field(default=None, repr=False)
    issues: tuple[QualityIssue, ...] = ()

    @property
    def flags(self) -> tuple[str, ...]:
        """The distinct checks of `issues`; empty if the figures are reliable."""
        return tuple(dict.fromkeys(issue.check for issue in self.issues))

    @property
    def not_detectable(self) -> tuple[str, ...]:
        """Those of `FIGURES_WITH_INTERVALS` whose interval contains 0."""
        intervals = {name: self.get_interval(name) for name in FIGURES_WITH_INTERVALS}
        return tuple(name for name, interval in intervals.items() if interval and interval[0] <= 0 <= interval[1])

    @property
    def has_masks(self) -> bool:
        """Whether the later session has a tumor mask, as the first always does."""
        return self.registration.scans[self.later].session.tumor_mask is not None

    def get_interval(self, name: str) -> tuple[float, float] | None:
        """The 95% interval of one of `FIGURES_WITH_INTERVALS`."""
        low, high = (getattr(self, bound) for bound in get_bound_names(name))
        return None if low is None else (low, high)

    def compute_annual_rate(self, amount: float | None) -> float | None:
        """Any change as a rate. None without dates, or at 0 days."""
        return amount * _DAYS_PER_YEAR / self.days if self.days and amount is not None else None

    @property
    def infiltration(self) -> Volume | None:
        """On the mean space's grid. None if the later session has no tumor mask."""
        return self.model.compute_infiltration(self.registration.scans[0].grid) if self.model else None

    @property
    def log_jacobian(self) -> Volume | None:
        """On the mean space's grid."""
        return self.model.compute_log_jacobian(self.registration.scans[0].grid) if self.model else None


@dataclass(frozen=True, eq=False)
class GrowthSeries:
    """What is measured once per series. The growth between any two of its sessions follows from it.

    Attributes:
        masked_indices: The sessions that have a tumor mask; at least two.
        scans: By index, on one coarse grid of the mean space, except those whose deformation a flag invalidates.
        csf_ml: By index, the CSF volume; empty if CSF has no contrast.
        new_fluids: By pair of consecutive `scans` that have a tumor mask.
        added_ml: By index, a volume whose differences are the expansions, within a stretch without a new cavity.
        expansions: A cache of the pairs that the tables need.
    """

    registration: Registration
    masked_indices: list[int]
    scans: dict[int, ResampledScan]
    midline: Plane
    csf: CsfFractions
    csf_ml: dict[int, float]
    new_fluids: dict[Pair, NewFluid]
    added_ml: dict[int, float] = field(default_factory=dict)
    expansions: dict[Pair, Expansion | None] = field(default_factory=dict)

    def compare_sessions(self, first: int, later: int) -> Growth:
        """The change from the session at index `first`, which must be in `masked_indices`, to any other."""
        start, end = (self.registration.scans[index].session for index in (first, later))
        first_ml, new_fluid = self._get_tumor_ml(first), NewFluid()
        days = end.date - start.date if start.date and end.date else None
        growth = Growth(self.registration, first, later, days, first_ml)
        if end.tumor_mask:
            growth = replace(growth, tumor_ml=(tumor_ml := self._get_tumor_ml(later)), change_ml=tumor_ml - first_ml)
        if first in self.scans and later in self.scans:
            growth, new_fluid = self._add_split(self._add_shifts(growth)), self._find_cavity(*sorted((first, later)))
        issues = find_issues(self.registration, first, later, new_fluid, self.csf.source)
        return _remove_invalid_figures(replace(growth, issues=issues))

    def compare_with_baseline(self) -> list[Growth]:
        """The rows of growth.csv: each later session against the first that has a tumor mask."""
        first = self.masked_indices[0]
        return parallel_map(partial(self.compare_sessions, first), range(first + 1, len(self.registration.scans)))

    def fit_expansions(self) -> None:
        """Fill `added_ml` and `expansions`."""
        stretches = [[index] for index in self.masked_indices if index in self.scans][:1]
        for (_, later), fluid in self.new_fluids.items():
            if fluid.is_cavity:
                stretches.append([])
            stretches[-1].append(later)

        def estimate_expansion(pair: Pair) -> Estimate:
            expansion = self._measure_expansion(pair)
            if pair[0] == self.masked_indices[0] or pair in self.new_fluids:
                self.expansions[pair] = expansion
            return Estimate(expansion.expansion_ml.sum(), expansion.standard_error_ml) if expansion else Estimate()

        for indices in stretches:
            pairs = list_pairs(indices)
            estimates = dict(zip(pairs, parallel_map(estimate_expansion, pairs), strict=True))
            self.added_ml.update(fit_added_volumes(estimates, {index: self._get_tumor_ml(index) for index in indices}))

    def _get_tumor_ml(self, index: int) -> float:
        return float(self.registration.scans[index].session.measured_tumor_mask.nonzero_ml)

    def _measure_expansion(self, pair: Pair) -> Expansion | None:
        if pair in self.expansions:
            return self.expansions[pair]
        return measure_expansion([self.scans[index] for index in pair], [self.csf.fractions[index] for index in pair])

    def _add_shifts(self, growth: Growth) -> Growth:
        first, later = growth.first, growth.later
        csf = (self.csf.fractions[first] + self.csf.fractions[later]) / 2
        displacements = sample_displacements(self.scans[first], self.scans[later], csf)
        shift_mm, low_mm, high_mm = displacements.compute_midline_shift(self.midline) or (None, None, None)
        return replace(
            growth,
            displaced_ml=displacements.displaced_ml,
            shifts_mm=displacements.band_means_mm,
            midline_shift_mm=shift_mm,
            midline_shift_low_mm=low_mm,
            midline_shift_high_mm=high_mm,
            csf_change_ml=self.csf_ml[later] - self.csf_ml[first] if self.csf_ml else None,
            csf_source=self.csf.source,
        )

    def _add_split(self, growth: Growth) -> Growth:
        """The total change comes from the full-resolution masks, which the coarse model only approximates."""
        before, after = self.scans[growth.first], self.scans[growth.later]
        if growth.change_ml is None:
            return replace(growth, model=GrowthModel.from_scans(before, after, None))
        expansion_ml = self.added_ml[growth.later] - self.added_ml[growth.first]
        lesion, swelling_ml, error_ml, outline_error_ml = None, 0.0, 0.0, 0.0
        if direct := self._measure_expansion((growth.first, growth.later)):
            lesion, swelling_ml = fit_lesion_model(before, after, direct, expansion_ml), float(direct.swelling_ml.sum())
            error_ml = math.hypot(direct.standard_error_ml, expansion_ml - direct.expansion_ml.sum())
            outline_error_ml = _OUTLINE_ERROR_MM * math.hypot(*direct.areas_mm2) / 1000
        net_ml, turnover_ml = growth.change_ml - expansion_ml, lesion.turnover_ml if lesion else 0.0
        margin_ml, net_margin_ml = Z_95 * error_ml, Z_95 * math.hypot(error_ml, outline_error_ml)
        return replace(
            growth,
            expansion_ml=expansion_ml,
            expansion_low_ml=expansion_ml - margin_ml,
            expansion_high_ml=expansion_ml + margin_ml,
            infiltration_ml=turnover_ml + max(net_ml, 0),
            regression_ml=turnover_ml + max(-net_ml, 0),
            net_infiltration_ml=net_ml,
            net_infiltration_low_ml=net_ml - net_margin_ml,
            net_infiltration_high_ml=net_ml + net_margin_ml,
            swelling_ml=swelling_ml,
            model=GrowthModel.from_scans(before, after, lesion),
        )

    def _find_cavity(self, first: int, later: int) -> NewFluid:
        """A cavity may have collapsed by the later session, so each step between the two is checked as well."""
        fluids = [fluid for (start, end), fluid in self.new_fluids.items() if first <= start and end <= later]
        if (first, later) not in self.new_fluids:
            fluids.append(measure_new_fluid(self.scans[first], self.scans[later]))
        return max(fluids, key=lambda fluid: fluid.is_cavity)


def measure_series(registration: Registration) -> GrowthSeries | None:
    """None across a surgery, and unless two sessions have a tumor mask."""
    masked_indices = [index for index, scan in enumerate(registration.scans) if scan.session.tumor_mask]
    if registration.across_surgery or len(masked_indices) < 2:
        return None
    registration = registration.calibrated
    indices = list_measurable_indices(registration) or masked_indices[:1]
    measurable = [registration.scans[index] for index in indices]
    resampled = parallel_map(partial(ResampledScan.from_scan, grid=build_coarse_grid(measurable)), measurable)
    scans = dict(zip(indices, resampled, strict=True))
    csf, steps = estimate_csf(scans), pairwise(index for index in masked_indices if index in scans)
    new_fluids = {(first, later): measure_new_fluid(scans[first], scans[later]) for first, later in steps}
    csf_ml = compute_csf_volumes_ml(scans, csf)
    series = GrowthSeries(registration, masked_indices, scans, find_midline(resampled), csf, csf_ml, new_fluids)
    series.fit_expansions()
    return series


def measure_growth(result: Registration) -> list[Growth]:
    """Each later session against the first that has a tumor mask. Empty where `measure_series` gives None."""
    series = measure_series(result)
    return series.compare_with_baseline() if series else []


def get_bound_names(name: str) -> tuple[str, str]:
    """The attributes and columns with the interval of `name`: expansion_low_ml and expansion_high_ml, for example."""
    figure, _, unit = name.rpartition("_")
    return f"{figure}_low_{unit}", f"{figure}_high_{unit}"


def _remove_invalid_figures(growth: Growth) -> Growth:
    """One session's issue leaves the other session's tumor volume valid."""
    get_name = growth.registration.get_session_name
    other_volumes = {get_name(growth.first): "tumor_ml", get_name(growth.later): "first_tumor_ml"}
    names = {
        name
        for issue in growth.issues
        for name in INVALIDATED_FIGURES[issue.check]
        if name != other_volumes.get(issue.session or "")
    }
    names.update(*map(get_bound_names, names.intersection(FIGURES_WITH_INTERVALS)))
    empty: dict[str, Any] = {name: (None,) * len(BANDS_MM) if name == "shifts_mm" else None for name in names}
    return replace(growth, **empty)
