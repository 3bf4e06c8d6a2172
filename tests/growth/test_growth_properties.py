"""Continuity, additivity and antisymmetry of the growth figures, and their intervals."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from growth_phantom import (
    COARSE_GRID,
    MEAN_GRID,
    SECOND_CENTER,
    TUMOR_CENTER,
    build_scan,
    get_ball_ml,
    make_ball,
    make_expansion,
    measure_scans,
    select_nothing,
)
from hypothesis import given
from hypothesis import strategies as st

from regpipe.data.quality import QualityIssue
from regpipe.data.registration import Registration
from regpipe.growth.adjustment import Estimate, fit_added_volumes, list_pairs
from regpipe.growth.measure import measure_series
from regpipe.growth.table import GROWTH_COLUMNS, build_growth_rows


def build_coarse_scan(tumor, *arguments, **options):
    return build_scan(tumor, *arguments, grid=COARSE_GRID, **options)


def add_distortion(deform, amplitude_mm):
    return lambda points: deform(points) + amplitude_mm * np.sin(points / 9 + np.array([[1], [2], [3]]))


@pytest.fixture(scope="module")
def series():
    stages = [(8, 8, 0), (11, 10, 0.3), (16, 13, -0.3), (14, 12, 0.1)]
    scans = [
        build_coarse_scan(make_ball(outline), add_distortion(make_expansion(8, radius), distortion_mm))
        for outline, radius, distortion_mm in stages
    ]
    return measure_series(Registration("given", {}, 0, scans))


def test_expansion_is_additive_over_sessions(series):
    expansions_ml = {pair: series.compare_sessions(*pair).expansion_ml for pair in combinations(range(4), 2)}
    for a, b, c in combinations(range(4), 3):
        assert expansions_ml[a, b] + expansions_ml[b, c] == pytest.approx(expansions_ml[a, c])
    low_ml, high_ml = series.compare_sessions(0, 2).get_interval("expansion_ml")
    assert 3 < low_ml < get_ball_ml(13) - get_ball_ml(8) < high_ml < 12


def test_reversing_a_series_negates_its_figures_and_maps(series):
    scans = series.registration.scans[1:3]
    (forward,), (backward,) = measure_scans(*scans), measure_scans(*scans[::-1])
    for name in ("expansion_ml", "net_infiltration_ml", "midline_shift_mm"):
        assert -getattr(backward, name) == pytest.approx(getattr(forward, name), abs=1e-3)
        assert -np.flip(backward.get_interval(name)) == pytest.approx(forward.get_interval(name), abs=1e-3)
    assert backward.displaced_ml == pytest.approx(forward.displaced_ml)
    assert np.mean(backward.infiltration.data != -forward.infiltration.data) < 1e-5


def test_an_invalid_session_does_not_affect_the_others(series):
    first, _, later, _ = series.registration.scans
    truncated = build_coarse_scan(make_ball(20), excluded=lambda points: points[2] > 0)
    issue = QualityIssue("coverage", "truncated", session="scan 2")
    growth = measure_series(Registration("given", {}, 0, [first, truncated, later], (issue,))).compare_sessions(0, 2)
    assert growth.expansion_ml == measure_scans(first, later)[0].expansion_ml


def test_a_new_lesion_expands_like_one_that_grows_from_a_speck():
    later = build_scan(make_ball(14), make_expansion(6, 12, spread_radius=9))
    first = build_scan(select_nothing)
    (new,), (grown,) = measure_scans(first, later), measure_scans(build_scan(make_ball(2)), later)
    assert new.expansion_ml == pytest.approx(grown.expansion_ml, rel=0.01)
    assert new.expansion_ml == pytest.approx(get_ball_ml(12) - get_ball_ml(6), rel=0.05)
    mapped_ml = np.expm1(new.log_jacobian.data[later.warped_tumor.data]).sum() * MEAN_GRID.voxel_ml
    assert mapped_ml == pytest.approx(new.expansion_ml, rel=0.15)


def test_swelling_of_the_surrounding_tissue_is_not_expansion():
    swell, expand = make_expansion(30, 31.36), make_expansion(10, 13)  # 14% throughout 30 mm
    later = build_scan(make_ball(13.6), lambda points: swell(points) + expand(points) - points)
    (growth,) = measure_scans(build_scan(make_ball(10)), later)
    assert growth.expansion_ml == pytest.approx(get_ball_ml(13 + 10 / 22) - get_ball_ml(10), rel=0.05)
    assert growth.swelling_ml > 0.15 * growth.expansion_ml


def test_growth_into_a_labeled_cavity_is_expansion():
    def build_operated_scan(cavity_radius):
        scan = build_scan(make_ball(15), csf=make_ball(12, SECOND_CENTER))
        lesion = scan.session.tumor_mask
        cavity = make_ball(cavity_radius, TUMOR_CENTER)(lesion.grid.get_points().reshape(3, -1))
        cavity = lesion.with_data(cavity.reshape(lesion.grid.shape))
        session = replace(scan.session, tumor_mask=lesion.with_data(lesion.data & ~cavity.data), cavity_mask=cavity)
        return replace(scan, session=session)

    (growth,) = measure_scans(build_operated_scan(12), build_operated_scan(8))
    assert (growth.expansion_ml, growth.net_infiltration_ml, growth.csf_change_ml) == pytest.approx(
        (get_ball_ml(12) - get_ball_ml(8), 0, 0), abs=0.25
    )


def test_distortion_widens_the_intervals_and_is_not_detectable():
    first = build_coarse_scan(make_ball(15))
    widths = []
    for amplitude_mm in (0.02, 0.1):
        (growth,) = measure_scans(first, build_coarse_scan(make_ball(15), add_distortion(np.copy, amplitude_mm)))
        widths.append(growth.expansion_high_ml - growth.expansion_low_ml)
    assert widths[1] == pytest.approx(5 * widths[0], rel=0.1)
    (row,) = build_growth_rows(growth.registration, [growth])
    cells = dict(zip(GROWTH_COLUMNS, row, strict=True))
    assert cells["not_detectable"] == "expansion_ml;net_infiltration_ml;midline_shift_mm"
    assert float(cells["expansion_low_ml"]) < 0 < float(cells["expansion_high_ml"])


def test_the_adjustment_trusts_the_precise_estimates():
    estimates = {(0, 1): Estimate(1, 0.1), (1, 2): Estimate(20, 2), (0, 2): Estimate(25, 2)}
    added_ml = fit_added_volumes(estimates, {0: 30, 1: 35, 2: 80})
    assert (added_ml[1] - added_ml[0], added_ml[2] - added_ml[0]) == pytest.approx((1, 23), abs=0.01)


@given(st.lists(st.floats(0, 100), min_size=1, max_size=9), st.integers(0, 99))
def test_no_adjusted_expansion_exceeds_its_tumors(volumes_ml, seed):
    rng, tumor_ml = np.random.default_rng(seed), dict(enumerate(volumes_ml))
    estimates = {pair: Estimate(rng.normal(0, 50), rng.uniform(0, 5)) for pair in list_pairs(list(tumor_ml))}
    added_ml = fit_added_volumes(estimates, tumor_ml)
    for first, later in combinations(tumor_ml, 2):
        assert -tumor_ml[first] <= added_ml[later] - added_ml[first] <= tumor_ml[later]
