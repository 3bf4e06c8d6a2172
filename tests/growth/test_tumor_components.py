"""Expansion, infiltration and regression against closed forms."""

import numpy as np
import phantom
import pytest
from growth_phantom import (
    COARSE_GRID,
    IDENTITY,
    MEAN_GRID,
    SCAN_GRID,
    SECOND_CENTER,
    TUMOR_CENTER,
    VENTRICLE_CENTER,
    build_oblique_grid,
    build_scan,
    get_ball_ml,
    get_components,
    make_ball,
    make_expansion,
    measure_scans,
    select_nothing,
)
from hypothesis import given
from hypothesis import strategies as st

from regpipe.core.affine import apply_affine, build_affine
from regpipe.growth.shift import BANDS_MM
from regpipe.preprocessing.quality.coverage import check_tumor_coverage


def test_an_expanding_ball_has_no_infiltration():
    (growth,) = measure_scans(build_scan(make_ball(8)), build_scan(make_ball(10), make_expansion(8, 10)))
    assert get_components(growth) == pytest.approx((get_ball_ml(10) - get_ball_ml(8), 0, 0), abs=0.2)
    inside = make_ball(7)(MEAN_GRID.get_points().reshape(3, -1)).reshape(MEAN_GRID.shape)
    assert np.exp(growth.log_jacobian.data[inside]) == pytest.approx(1.95, abs=0.06)


@pytest.mark.parametrize(("first", "later"), [(8, 13), (13, 8)])
def test_without_displacement_all_change_is_infiltration_or_regression(first, later):
    (growth,) = measure_scans(build_scan(make_ball(first)), build_scan(make_ball(later)))
    change = get_ball_ml(later) - get_ball_ml(first)
    assert get_components(growth) == pytest.approx((0, max(change, 0), max(-change, 0)), abs=0.06)
    assert growth.infiltration.data.dtype == np.int8
    assert growth.infiltration.data.sum() * MEAN_GRID.voxel_ml == pytest.approx(change, rel=0.03)
    assert abs(growth.log_jacobian.data).max() < 1e-3
    assert (growth.displaced_ml, *growth.shifts_mm) == pytest.approx((0, 0, 0, 0), abs=1e-3)


@pytest.mark.parametrize(
    ("scaling", "grid"),
    [
        (IDENTITY, SCAN_GRID),
        (phantom.build_rigid_affine((5, 10, -8), (3, -2, 1)) @ build_affine((0.85, 0.95, 0.9)), SCAN_GRID),
        (IDENTITY, build_oblique_grid((-1, 1, 5), (15, 5, 0))),
    ],
    ids=["identity", "scaled and rotated", "thick slices"],
)
def test_expansion_that_the_field_spreads_over_the_rim_is_recovered(scaling, grid):
    expansion, rim = get_ball_ml(14) - get_ball_ml(10), get_ball_ml(16) - get_ball_ml(10)
    outline = make_ball(np.cbrt(16**3 + 14**3 - 10**3))
    first = build_scan(make_ball(10), scaling=scaling)
    later = build_scan(
        outline,
        make_expansion(10, 14, spread_radius=16),
        scaling=scaling,
        grid=grid,
        pose=phantom.build_rigid_affine((4, 7, -5), (2, 1, -1)),
    )
    (growth,) = measure_scans(first, later)
    assert get_components(growth) == pytest.approx((expansion, rim, 0), abs=0.35)

    # The maps integrate to the table's values, and normal tissue keeps its volume.
    voxel_ml, log = MEAN_GRID.transform(scaling).voxel_ml, growth.log_jacobian.data
    assert np.expm1(log[first.warped_tumor.data]).sum() * voxel_ml == pytest.approx(growth.expansion_ml, rel=0.04)
    later_ml = later.jacobian.data[growth.infiltration.data > 0].sum() * voxel_ml
    assert later_ml == pytest.approx(growth.infiltration_ml, rel=0.04)
    assert abs(log[growth.infiltration.data > 0]).max() < 0.03


def test_displacement_outside_the_mask_is_not_infiltration():
    (growth,) = measure_scans(
        build_scan(make_ball(10)), build_scan(make_ball(13), make_expansion(10, 13, spread_radius=12))
    )
    assert get_components(growth) == pytest.approx((get_ball_ml(13) - get_ball_ml(10), 0, 0), abs=0.4)
    assert growth.infiltration.nonzero_ml < 0.4


def test_contraction_and_regression_are_separated():
    (growth,) = measure_scans(build_scan(make_ball(14)), build_scan(make_ball(9), make_expansion(14, 12)))
    assert get_components(growth) == pytest.approx(
        (get_ball_ml(12) - get_ball_ml(14), 0, get_ball_ml(12) - get_ball_ml(9)), abs=0.2
    )


def test_a_translated_mask_has_equal_infiltration_and_regression():
    (growth,) = measure_scans(
        build_scan(make_ball(10)), build_scan(make_ball(10, TUMOR_CENTER + np.array([[0], [5], [0]])))
    )
    lens = np.pi * (4 * 10 + 5) * (2 * 10 - 5) ** 2 / 12 / 1000
    assert get_components(growth) == pytest.approx((0, get_ball_ml(10) - lens, get_ball_ml(10) - lens), abs=0.12)


def test_each_component_has_its_own_ratio_and_a_new_one_without_mass_effect_is_infiltration():
    def select_first(points):
        return make_ball(8)(points) | make_ball(11, SECOND_CENTER)(points)

    def select_later(points):
        return make_ball(10)(points) | make_ball(9.7, SECOND_CENTER)(points) | make_ball(6, VENTRICLE_CENTER)(points)

    def deform(points):
        return make_expansion(8, 10)(points) + make_expansion(11, 9.7, SECOND_CENTER)(points) - points

    (growth,) = measure_scans(build_scan(select_first), build_scan(select_later, deform))
    assert growth.expansion_ml == pytest.approx(
        get_ball_ml(10) - get_ball_ml(8) + get_ball_ml(9.7) - get_ball_ml(11), abs=0.15
    )
    assert growth.net_infiltration_ml == pytest.approx(get_ball_ml(6), abs=0.2)
    centers = (
        apply_affine(MEAN_GRID.inverse, np.hstack([TUMOR_CENTER, SECOND_CENTER, VENTRICLE_CENTER])).round().astype(int)
    )
    assert np.exp(growth.log_jacobian.data[tuple(centers)]) == pytest.approx([1.95, (9.7 / 11) ** 3, 1], rel=0.04)
    assert growth.infiltration.data[tuple(centers)].tolist() == [0, 0, 1]


def select_ventricle(points):
    return (points[0] < TUMOR_CENTER[0] - 4) & (points[0] > -8) & make_ball(24)(points)


@pytest.mark.parametrize("space", ["ventricle", "outside"])
def test_growth_into_csf_is_expansion_without_tissue_displacement(space):
    def select_outside(points):
        return points[0] > TUMOR_CENTER[0] + 4

    def select_flattened(points):
        return make_ball(15)(points) & ~(select_ventricle if space == "ventricle" else select_outside)(points)

    surroundings = {"csf": select_ventricle} if space == "ventricle" else {"excluded": select_outside}
    (growth,) = measure_scans(build_scan(select_flattened, **surroundings), build_scan(make_ball(15), **surroundings))
    cap = np.pi * 11**2 * (3 * 15 - 11) / 3 / 1000
    assert growth.change_ml == pytest.approx(cap, rel=0.03)
    assert get_components(growth) == pytest.approx((cap, 0, 0), abs=0.15 * cap)
    assert growth.infiltration.nonzero_ml < 0.15 * cap


def test_a_dark_hole_in_the_mask_counts_as_tumor():
    def select_ring(points):
        return make_ball(12)(points) & ~make_ball(7)(points)

    def select_dark(points):
        return make_ball(7)(points) | make_ball(10, SECOND_CENTER)(points)

    (growth,) = measure_scans(build_scan(make_ball(12), csf=select_dark), build_scan(select_ring, csf=select_dark))
    assert (growth.change_ml, *get_components(growth), growth.csf_change_ml) == pytest.approx((0,) * 5, abs=0.02)


def test_an_empty_mask_has_zero_volume():
    empty, tumor = build_scan(select_nothing), build_scan(make_ball(9))
    appeared, absent = measure_scans(empty, tumor, empty)
    assert (appeared.first_tumor_ml, *get_components(appeared)) == (0, 0, appeared.tumor_ml, 0)
    assert appeared.tumor_ml == pytest.approx(get_ball_ml(9), rel=0.02)
    assert (absent.change_ml, *get_components(absent)) == (0, 0, 0, 0)
    assert absent.shifts_mm == (None,) * len(BANDS_MM)
    assert not absent.infiltration.data.any()
    (vanished,) = measure_scans(tumor, empty)
    assert get_components(vanished) == pytest.approx((0, 0, get_ball_ml(9)), abs=0.05)


def test_a_session_without_a_mask_has_no_tumor_volumes():
    unmasked, masked = (
        build_scan(None, make_expansion(8, 10), grid=COARSE_GRID),
        build_scan(make_ball(8), grid=COARSE_GRID),
    )
    assert measure_scans(masked, unmasked, unmasked) == []
    without, with_mask = measure_scans(unmasked, masked, unmasked, masked)
    assert [(g.first, g.later) for g in (without, with_mask)] == [(1, 2), (1, 3)]
    assert (without.tumor_ml, without.change_ml, *get_components(without), without.infiltration) == (None,) * 6
    assert without.shifts_mm[0] > 0.5
    assert without.log_jacobian.data.max() == pytest.approx(np.log(1.95), abs=0.05)


@pytest.mark.parametrize("radius", [8, 12])
@pytest.mark.parametrize("scale", [0.8, 1.25])
@pytest.mark.parametrize("rim_mm", [-3, 3])
def test_the_components_match_the_closed_forms_for_concentric_balls(radius, scale, rim_mm):
    propagated, later = scale * radius, scale * radius + rim_mm
    first_scan = build_scan(make_ball(radius))
    (growth,) = measure_scans(first_scan, build_scan(make_ball(later), make_expansion(radius, propagated)))
    expansion_ml = min(get_ball_ml(propagated) - get_ball_ml(radius), get_ball_ml(later))  # as in `fit_added_volumes`
    net_ml = get_ball_ml(later) - get_ball_ml(radius) - expansion_ml
    assert get_components(growth) == pytest.approx((expansion_ml, max(net_ml, 0), max(-net_ml, 0)), abs=0.25)


@given(st.floats(0, 14), st.floats(0, 16), st.floats(0.6, 1.5), st.floats(0, 30))
def test_degenerate_masks_give_no_negative_volume_and_finite_maps(first_radius, later_radius, scale, offset_mm):
    center, start = TUMOR_CENTER + np.array([[offset_mm], [0], [0]]), max(first_radius, 1)
    first = build_scan(make_ball(first_radius, center), grid=COARSE_GRID)
    later = build_scan(make_ball(later_radius), make_expansion(start, scale * start, center), grid=COARSE_GRID)
    (growth,) = measure_scans(first, later)
    assert min(growth.infiltration_ml, growth.regression_ml, growth.first_tumor_ml + growth.expansion_ml) >= 0
    assert np.isfinite(growth.log_jacobian.data).all()


def test_global_scaling_expands_the_tumor_like_all_other_tissue():
    (growth,) = measure_scans(
        build_scan(make_ball(10)), build_scan(make_ball(10.2, 1.02 * TUMOR_CENTER), lambda points: 1.02 * points)
    )
    assert growth.expansion_ml == pytest.approx(get_ball_ml(10.2) - get_ball_ml(10), abs=0.03)


def test_a_truncated_tumor_gets_a_quality_issue():
    truncating_grid = COARSE_GRID.crop((slice(15, 43), slice(0, 51), slice(0, 36)))
    assert not check_tumor_coverage(build_scan(make_ball(12), grid=COARSE_GRID).session).issues
    (issue,) = check_tumor_coverage(build_scan(make_ball(12), grid=truncating_grid).session).issues
    assert (issue.check, issue.severity) == ("coverage", "warning")
