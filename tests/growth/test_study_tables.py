"""The study's tables for balls of known volume, in scans with different poses and a known deformation."""

import math
from dataclasses import replace

import numpy as np
import phantom
import pytest
from growth_phantom import MEAN_GRID, build_oblique_grid, get_ball_ml
from hypothesis import given
from hypothesis import strategies as st

from regpipe.core.affine import apply_affine, build_affine
from regpipe.core.displacement import Deformation, DisplacementField
from regpipe.core.volume import Volume
from regpipe.data.cohort import Date
from regpipe.data.label_schemes import LABEL_SCHEMES
from regpipe.data.quality import QualityIssue
from regpipe.data.registration import RegisteredScan, Registration
from regpipe.data.session import Session
from regpipe.growth.study.cohort_maps import combine_subject_maps
from regpipe.growth.study.lesions import track_lesions
from regpipe.growth.study.locations import build_recurrence_rows, build_region_rows, classify_recurrence
from regpipe.growth.study.response import build_response_rows, classify_response
from regpipe.growth.study.tumor import build_volume_rows, list_session_tumors
from regpipe.io.icbm import get_cropped_grid

GRID, MAP_GRID = build_oblique_grid((-1.5, 1.4, 1.7)), build_oblique_grid((1.1, -1.2, 2), degrees=(-4, 3, 0))
EDEMA, ENHANCING, CAVITY = 2, 3, 4
A, B, C = (-12, 0, 0), (12, 0, 0), (0, 32, 6)


def get_transforms(index):
    """The pose, and the deformation: a shift that would separate small lesions if it were ignored."""
    return phantom.build_rigid_affine((4 * index, 0, -6 * index), (0, index, 0)), build_affine(shift=(0, 0, 4 * index))


def get_tissue_points(grid, index):
    pose, shift = get_transforms(index)
    return apply_affine(np.linalg.inv(pose @ shift), grid.get_points())


def build_series(*sessions, days=None, issues=(), maps=None):
    """Each session is a list of (label, center, radius) in the mean space. `maps` are session fields by scan index."""
    scans = []
    for index, balls in enumerate(sessions):
        points, labels = get_tissue_points(GRID, index), np.zeros(GRID.shape, np.int16)
        for label, center, radius in balls:
            labels[radius > np.linalg.norm(points.T - center, axis=-1).T] = label
        image, brain = Volume(points[0].astype(np.float32), GRID), Volume(np.ones(GRID.shape, bool), GRID)
        session = Session("scan", image, brain, date=days and Date(days[index]), **(maps or {}).get(index, {}))
        session = session.with_tumor_labels(Volume(labels, GRID), LABEL_SCHEMES["brats2024"])
        pose, shift = get_transforms(index)
        fields = (DisplacementField.from_affine(matrix, MEAN_GRID) for matrix in (shift, np.linalg.inv(shift)))
        scans.append(RegisteredScan(MEAN_GRID, session, pose, Deformation(*fields)))
    return scans, list_session_tumors(Registration("given", {}, 0, scans), issues)


def get_response(tumors, compartment):
    lesions = list(track_lesions(tumors, compartment))
    return [row for row in build_response_rows(tumors, lesions) if row.compartment == compartment]


def test_compartments_have_their_volumes_and_the_cavity_is_not_tumor():
    _, tumors = build_series([(EDEMA, A, 20), (ENHANCING, A, 14), (CAVITY, A, 10)])
    large, medium, small = map(get_ball_ml, (20, 14, 10))
    expected = {"whole_tumor": large - small, "edema": large - medium, "enhancing": medium - small, "cavity": small}
    actual = {row.compartment: row.volume_ml for row in build_volume_rows(tumors)}
    assert actual == pytest.approx(expected | {"nonenhancing": 0}, rel=0.02)


def test_lesions_are_tracked_through_merge_split_appearance_and_disappearance():
    _, tumors = build_series(
        [(EDEMA, A, 10), (EDEMA, B, 7)],
        [(EDEMA, A, 15), (EDEMA, B, 11), (EDEMA, C, 4), (EDEMA, (0, -30, 0), 2)],
        [(EDEMA, A, 6), (EDEMA, B, 9), (EDEMA, C, 3.5)],
        [(EDEMA, B, 10)],
    )
    rows = list(track_lesions(tumors, "whole_tumor"))
    assert [(row.scan, row.lesion, row.event, row.parents) for row in rows] == [
        *[(1, 1, "baseline", ""), (1, 2, "baseline", "")],
        *[(2, 1, "merged", "1;2"), (2, 3, "new", "")],
        *[(3, 1, "split", "1"), (3, 3, "persistent", "3"), (3, 4, "split", "1")],
        *[(4, 1, "persistent", "1"), (4, 3, "gone", "3"), (4, 4, "gone", "4")],
    ]
    assert [row.measurable for row in rows[2:4]] == [True, False]
    assert rows[2].distance_mm == 0
    assert rows[3].distance_mm == pytest.approx(math.dist(A, C) - 10 - 4 + 0.7, abs=0.7)
    assert rows[7].change_ml == pytest.approx(get_ball_ml(10) - get_ball_ml(9), rel=0.1)
    assert rows[4].change_ml is None
    center = apply_affine(np.matmul(*get_transforms(3)), np.array(B, float)) * (-1, -1, 1)
    assert (rows[7].x_mm, rows[7].y_mm, rows[7].z_mm) == pytest.approx(center, abs=0.2)


def test_response_follows_baseline_nadir_and_previous_session():
    radii, days = (20, 12, 13, 14), (10, 110, 160, 360)
    _, tumors = build_series(*([(ENHANCING, A, radius)] for radius in radii), days=days)
    rows = get_response(tumors, "enhancing")
    categories = [None, "partial_response", "partial_response", "progressive_disease"]
    assert [row.rano_category_research_use for row in rows] == categories
    last = rows[-1]
    assert (last.days, last.baseline_scan, last.nadir_scan, last.previous_scan) == (350, 1, 2, 3)
    assert last.baseline_change_percent == pytest.approx(100 * (0.7**3 - 1), abs=1)
    assert last.nadir_change_percent == pytest.approx(100 * ((14 / 12) ** 3 - 1), abs=2)
    rate = 3 * math.log(14 / 13) / 200
    assert last.specific_growth_rate_percent_per_day == pytest.approx(100 * rate, rel=0.06)
    assert last.doubling_time_days == pytest.approx(math.log(2) / rate, rel=0.06)
    diameters = np.array(radii) * np.cbrt(8 * np.pi / 3)
    assert last.diametric_velocity_mm_per_year == pytest.approx(np.diff(diameters)[-1] / 200 * 365.25, rel=0.06)
    assert last.fitted_diametric_velocity_mm_per_year == pytest.approx(
        np.polyfit(days, diameters, 1)[0] * 365.25, rel=0.02
    )


def test_new_measurable_enhancement_inside_stable_edema_is_progression():
    first = [(EDEMA, (0, 0, 0), 32), (ENHANCING, A, 12)]
    _, tumors = build_series(first, [*first, (ENHANCING, B, 6.5)])
    assert get_response(tumors, "enhancing")[1].rano_category_research_use == "progressive_disease"
    assert get_response(tumors, "whole_tumor")[1].rano_category_research_use == "stable_disease"
    assert get_response(tumors, "whole_tumor")[1].doubling_time_days is None


def test_flagged_session_is_empty_and_is_no_reference():
    issues = [QualityIssue("coverage", "", session="scan 2"), QualityIssue("new_cavity", "", session="scan 4")]
    _, tumors = build_series(*([(EDEMA, A, radius)] for radius in (15, 8, 15, 6)), days=(0, 1, 2, 3), issues=issues)
    _, truncated, stable, resected = get_response(tumors, "whole_tumor")
    assert (truncated.volume_ml, truncated.flags) == (None, "coverage")
    assert (stable.nadir_scan, stable.rano_category_research_use, stable.flags) == (1, "stable_disease", "")
    assert (resected.rano_category_research_use, resected.doubling_time_days) == (None, None)
    assert {row.scan for row in track_lesions(tumors, "whole_tumor")} == {1, 3, 4}
    assert all(row.volume_ml is None for row in build_volume_rows(tumors) if row.scan == 2)


@pytest.mark.parametrize(
    ("volumes_ml", "options", "expected"),
    [
        ((4.2, 9, 3), {}, "progressive_disease"),
        ((13.9, 10, 10), {}, "stable_disease"),
        ((3.5, 10, 10), {}, "partial_response"),
        ((3.6, 10, 10), {}, "stable_disease"),
        ((6, 10, 10), {"is_enhancing": False}, "minor_response"),
        ((6.1, 10, 10), {"is_enhancing": False}, "stable_disease"),
        ((0, 10, 0), {"is_measurable": False}, "complete_response"),
        ((0.3, 0.1, 0.1), {"is_measurable": False, "was_measurable": False}, "stable_disease"),
        ((0, 0.2, 0.2), {"is_measurable": False, "was_measurable": False}, "stable_disease"),
    ],
)
def test_response_thresholds(volumes_ml, options, expected):
    assert classify_response(*volumes_ml, **options) == expected


@given(st.integers(0, 99), st.integers(1, 99), st.integers(1, 99), st.floats(0.1, 10))
def test_response_does_not_depend_on_the_unit(volume, baseline, nadir, scale):
    assert classify_response(volume, baseline, nadir) == classify_response(*scale * np.array([volume, baseline, nadir]))


def test_recurrence_thresholds():
    fractions = (1, 0.95, 0.94, 0.8, 0.79, 0.2, 0.19)
    expected = ["central"] * 2 + ["in_field"] * 2 + ["marginal"] * 2 + ["outside"]
    assert list(map(classify_recurrence, fractions)) == expected


def test_new_tumor_is_located_in_another_sessions_maps():
    """The maps divide the tissue at z = 6, through the new lesion's center, and the first lesion lies below that."""
    height = get_tissue_points(MAP_GRID, 1)[2]
    volumes = {"regions": np.where(height > 6, 1007, 3), "dose": 0.95 + (6 - height) / 100, "target": height < 14}
    maps = {1: {kind: Volume(data, MAP_GRID) for kind, data in volumes.items()}}
    maps[1]["dose"] = replace(maps[1]["dose"], data=volumes["dose"].astype(np.float32))
    first = [(EDEMA, (0, -10, -10), 9)]
    scans, tumors = build_series(first, first, [(EDEMA, (0, -10, -10), 7.5), (EDEMA, C, 10)], maps=maps)

    half_ml = get_ball_ml(10) / 2
    regions = [row for row in build_region_rows(scans, tumors) if row.scan == 3]
    assert [(row.region, row.map_scan, row.reference_scan) for row in regions] == [(3, 2, 1), (1007, 2, 1)]
    assert [row.new_ml for row in regions] == pytest.approx([half_ml] * 2, rel=0.05)
    assert regions[0].volume_ml == pytest.approx(half_ml + get_ball_ml(7.5), rel=0.05)

    dose, target = (row for row in build_recurrence_rows(scans, tumors) if row.compartment == "whole_tumor")
    assert (dose.scan, dose.reference_scan, dose.recurrence_class) == (3, 2, "marginal")
    assert dose.new_inside_fraction == pytest.approx(0.5, abs=0.02)
    cap_fraction = 2**2 * (3 * 10 - 2) / (4 * 10**3)
    assert target.new_inside_fraction == pytest.approx(1 - cap_fraction, abs=0.01)


def test_cohort_maps_average_over_the_subjects_that_cover_a_voxel():
    full = np.ones(get_cropped_grid().with_spacing(2).shape, bool)
    half = full.copy()
    half[0] = False
    subjects = [
        {"brain": full, "infiltration": full, "log_jacobian": 0.2 * full, "years": 2},
        {"brain": half, "infiltration": ~full, "log_jacobian": -0.1 * full, "years": 0.5},
    ]
    maps = {name: volume.data[:2, 0, 0].tolist() for name, volume in combine_subject_maps(subjects).items()}
    assert maps == {
        "subject_count": [1, 2],
        "infiltration_frequency": [1, 0.5],
        "mean_log_jacobian": pytest.approx([0.2, 0.05]),
        "mean_log_jacobian_per_year": pytest.approx([0.1, -0.05]),
    }
