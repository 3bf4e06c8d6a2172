"""Change against the baseline and the nadir, growth rates, and the volumetric categories of RANO 2.0."""

import math
from collections.abc import Iterator, Sequence
from statistics import linear_regression
from typing import NamedTuple

from regpipe.data.label_schemes import TUMOR_COMPARTMENTS, WHOLE_TUMOR
from regpipe.growth.study.lesions import LesionRow
from regpipe.growth.study.tumor import TRACKED_COMPARTMENTS, SessionTumor, count_days, join_flags

_DAYS_PER_YEAR = 365.25

# Wen et al., J Clin Oncol 2023, as ratios of volumes. The margin keeps rounding from deciding an exact threshold.
_MARGIN = 1e-9
_PROGRESSION_RATIO, _MINOR_RESPONSE_RATIO, _PARTIAL_RESPONSE_RATIO = 1.4 - _MARGIN, 0.6 + _MARGIN, 0.35 + _MARGIN


class ResponseRow(NamedTuple):
    """The nadir is the smallest earlier volume. Rates are since the previous scan, except for the fitted velocity."""

    scan: int
    session: str | None
    days: float | None
    compartment: str
    volume_ml: float | None = None
    baseline_scan: int | None = None
    baseline_change_ml: float | None = None
    baseline_change_percent: float | None = None
    nadir_scan: int | None = None
    nadir_change_ml: float | None = None
    nadir_change_percent: float | None = None
    previous_scan: int | None = None
    specific_growth_rate_percent_per_day: float | None = None
    doubling_time_days: float | None = None
    diametric_velocity_mm_per_year: float | None = None
    fitted_diametric_velocity_mm_per_year: float | None = None
    rano_category_research_use: str | None = None
    flags: str = ""


def build_response_rows(tumors: Sequence[SessionTumor], lesions: Sequence[LesionRow]) -> Iterator[ResponseRow]:
    """A row for each session and tumor compartment. A session with an invalid volume is no reference for others."""
    for compartment in (WHOLE_TUMOR, *TUMOR_COMPARTMENTS):
        series: dict[SessionTumor, float] = {}
        for tumor in (tumor for tumor in tumors if compartment in tumor.masks):
            row = ResponseRow(*tumor.key, compartment, flags=join_flags([tumor]))
            if tumor.is_valid:
                series[tumor] = tumor.masks[compartment].nonzero_ml
                row = row._replace(volume_ml=series[tumor])
                if len(series) > 1:
                    row = _add_changes(row, series, [lesion for lesion in lesions if lesion.compartment == compartment])
            yield row


def classify_response(
    volume_ml: float,
    baseline_ml: float,
    nadir_ml: float,
    *,
    is_measurable: bool = True,
    was_measurable: bool = True,
    has_new_lesion: bool = False,
    is_enhancing: bool = True,
) -> str:
    """The imaging criteria of RANO 2.0 for volumes, without confirmation scans, steroids or clinical status.

    Args:
        is_measurable: Whether the session has a measurable lesion, without which there is no progression.
        was_measurable: Whether the baseline has one, without which the best response is stable disease.
        has_new_lesion: Whether a measurable lesion has appeared.
        is_enhancing: Minor response exists only for non-enhancing disease.
    """
    if has_new_lesion or (is_measurable and volume_ml >= _PROGRESSION_RATIO * nadir_ml):
        return "progressive_disease"
    if was_measurable and volume_ml <= _PARTIAL_RESPONSE_RATIO * baseline_ml:
        return "partial_response" if volume_ml else "complete_response"
    if was_measurable and not is_enhancing and volume_ml <= _MINOR_RESPONSE_RATIO * baseline_ml:
        return "minor_response"
    return "stable_disease"


def _add_changes(row: ResponseRow, series: dict[SessionTumor, float], lesions: Sequence[LesionRow]) -> ResponseRow:
    """`series` has the valid volumes in ml up to the session of `row`."""
    *earlier, tumor = series
    baseline, nadir, previous = earlier[0], min(earlier, key=series.__getitem__), earlier[-1]
    volume_ml, flags = series[tumor], join_flags(series)
    row = row._replace(
        flags=flags,
        baseline_scan=baseline.number,
        baseline_change_ml=volume_ml - series[baseline],
        baseline_change_percent=_compute_percent_change(series[baseline], volume_ml),
        nadir_scan=nadir.number,
        nadir_change_ml=volume_ml - series[nadir],
        nadir_change_percent=_compute_percent_change(series[nadir], volume_ml),
        previous_scan=previous.number,
    )
    if "new_cavity" in flags:  # a resection is neither a response nor a growth rate
        return row
    if row.compartment in TRACKED_COMPARTMENTS:
        measurable = [lesion for lesion in lesions if lesion.measurable]
        category = classify_response(
            volume_ml,
            series[baseline],
            series[nadir],
            is_measurable=any(lesion.scan == tumor.number for lesion in measurable),
            was_measurable=any(lesion.scan == baseline.number for lesion in measurable),
            has_new_lesion=any(lesion.scan == tumor.number and lesion.event == "new" for lesion in measurable),
            is_enhancing=row.compartment == "enhancing",
        )
        row = row._replace(rano_category_research_use=category)
    if not (days := count_days(previous.scan.session, tumor.scan.session)):
        return row
    rate = math.log(volume_ml / series[previous]) / days if volume_ml and series[previous] else None
    return row._replace(
        specific_growth_rate_percent_per_day=rate and 100 * rate,
        doubling_time_days=math.log(2) / rate if rate else None,
        diametric_velocity_mm_per_year=_fit_diametric_velocity({previous: series[previous], tumor: volume_ml}),
        fitted_diametric_velocity_mm_per_year=_fit_diametric_velocity(series),
    )


def _fit_diametric_velocity(volumes_ml: dict[SessionTumor, float]) -> float:
    """The slope in mm/year of the mean tumor diameter (2V)^(1/3), over the dated sessions (Pallud et al., 2013)."""
    points = [(date.number, math.cbrt(2000 * ml)) for t, ml in volumes_ml.items() if (date := t.scan.session.date)]
    days, diameters_mm = zip(*points, strict=True)
    return linear_regression(days, diameters_mm).slope * _DAYS_PER_YEAR


def _compute_percent_change(reference_ml: float, volume_ml: float) -> float | None:
    return 100 * (volume_ml / reference_ml - 1) if reference_ml else None
