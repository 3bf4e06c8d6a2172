import csv
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from synthetic_series import (
    GRID,
    MARKER,
    build_growing_scans,
    build_scan,
    build_section,
    build_viewer,
    remove_from_brain_mask,
    sample_layer,
)

from regpipe.comparison.metrics.definitions import STSR_REMARK
from regpipe.core.volume import Volume
from regpipe.data.cohort import Date
from regpipe.data.quality import QualityIssue
from regpipe.pipeline.result import Result
from regpipe.report.charts import Axis
from regpipe.report.growth_charts import build_growth_charts
from regpipe.report.growth_tables import build_tables, read_section_tables
from regpipe.report.layers import limit_voxel_count
from regpipe.report.overview import Overview
from regpipe.report.subject import write_subject_page
from regpipe.report.tables import build_cell


@pytest.mark.parametrize("center", [(-15, -10, -8), (5, -38, 0)], ids=["enclosed", "at the surface"])
def test_the_worst_slice_of_a_brain_mask_crosses_the_region_that_it_lacks(center):
    scan = build_scan(affine=np.diag([0.8, 0.8, 0.8, 1]))  # the mean space has twice the subject's volume
    scans = [scan, remove_from_brain_mask(scan, 0.8 * np.array(center), 12), scan]
    missing_ml = scans[0].session.brain_mask.nonzero_ml - scans[1].session.brain_mask.nonzero_ml
    first, second, third = map(Overview.from_scans(scans).find_worst_points, range(3))
    assert np.linalg.norm(second.brain - center) < 8
    assert second.brain_mismatch_ml == pytest.approx(missing_ml, rel=0.25)
    assert first.brain_mismatch_ml == third.brain_mismatch_ml == 0


def test_the_worst_slices_cross_a_moved_tumor_and_a_change_in_normal_tissue():
    position = np.array([-12, -15, -14])
    moved = Overview.from_scans([build_scan(4), build_scan(center=position)]).find_worst_points(1)
    changed = Overview.from_scans([build_scan(1e-3), build_scan(center=position, has_mask=False)]).find_worst_points(1)
    assert moved.tumor == pytest.approx(position, abs=3)
    assert np.linalg.norm(changed.alignment - position) < 8
    assert changed.tumor is None


@pytest.mark.parametrize("scales", [(0.95, 1.05), (1.05, 0.95)])
def test_without_growth_the_jacobian_is_the_later_volume_over_the_first(scales):
    data = build_viewer(build_section([build_scan(scale=scale, has_mask=False) for scale in scales]))
    maps = data["sessions"][1]["maps"]
    center_level = sample_layer(data, maps["jacobian"])[*np.array(data["shape"]) // 2]
    assert 2 ** ((center_level - 128) / 127) == pytest.approx((scales[1] / scales[0]) ** 3, rel=0.02)
    assert set(maps) == {"jacobian"}


def test_a_tumor_that_moves_left_infiltrates_on_its_left():
    data = build_viewer(build_section([build_scan(center=MARKER - [shift, 0, 0]) for shift in (0, 8)]))
    levels = sample_layer(data, data["sessions"][1]["maps"]["infiltration"])
    assert ndimage.center_of_mass(levels > 192)[2] < ndimage.center_of_mass(levels < 64)[2] - 8


@given(st.lists(st.integers(1, 300), min_size=3, max_size=3), st.integers(1, 10**7))
def test_a_subsampled_volume_stays_near_its_voxel_limit_and_in_position(shape, limit):
    grid = replace(GRID, shape=tuple(shape))
    volume = limit_voxel_count(Volume(np.broadcast_to(False, shape), grid), limit)
    assert np.prod(np.array(volume.grid.shape) - 1) <= limit
    assert np.prod(shape) > limit or volume.grid.matches(grid)


def test_the_growth_curves_add_up_over_days_and_carry_their_intervals():
    section = replace(build_section(build_growing_scans()), first_date=Date(-10))
    volumes, changes, _ = build_growth_charts(section, read_section_tables(section))
    curves = {curve.name: np.array([point.y for point in curve.points]) for curve in changes.curves}
    assert changes.x_labels == [(10, "m00"), (190, "m06"), (370, "m12")]
    assert volumes.curves[0].points[-1][:2] == pytest.approx((370, 4 / 3 * np.pi * 13.2**3 / 1000), rel=0.05)
    assert curves["Expansion"] + curves["Net infiltration"] == pytest.approx(curves["Tumor volume"], abs=0.002)
    assert curves["Infiltration"] + curves["Regression"] == pytest.approx(curves["Net infiltration"], abs=0.002)
    interval = section.growths[-1].get_interval("expansion_ml")
    assert changes.curves[1].points[-1].y_interval == pytest.approx(interval, abs=0.001)


def test_a_change_within_its_interval_is_shown_as_not_detectable(tmp_path):
    section = build_section(build_growing_scans()[:2])
    growth = replace(section.growths[0], expansion_ml=1.0, expansion_low_ml=-0.5, expansion_high_ml=2.5)
    write_subject_page(tmp_path / "page.html", "", [replace(section, growths=[growth])])
    assert re.search(r"95% interval .0\.5 to \+2\.5, not detectable", (tmp_path / "page.html").read_text())


@pytest.mark.parametrize(("bounds", "side"), [((2, 3, 4.5), "right"), ((-4.5, -3, -2), "left")])
def test_the_midline_shift_and_its_interval_are_toward_the_named_side(bounds, side):
    row = dict(
        zip(("midline_shift_low_mm", "midline_shift_mm", "midline_shift_high_mm"), map(str, bounds), strict=True)
    )
    assert build_cell(row, "midline_shift_mm")[:3] == (f"3.0 {side}", 3, ("2.0 to 4.5",))


def test_a_flag_stands_in_the_cells_that_it_empties():
    section = build_section(build_growing_scans(), issues=(QualityIssue("thick_slices", "8 mm", session="m06"),))
    _, split, mass_effect, *_ = build_tables(section, read_section_tables(section))
    assert [cell.flags for cell in split.rows[0]] == [split.rows[0][0].flags, *[()] * 6]
    assert "thick_slices" in split.rows[0][0].flags
    assert mass_effect.rows[0][1][::3] == ("\N{EN DASH}", ("thick_slices",))
    assert not any("thick_slices" in cell.flags for cell in mass_effect.rows[1])


@given(st.lists(st.floats(-1e6, 1e6)))
def test_an_axis_spans_its_values_with_a_few_ticks(values):
    axis = Axis.from_values("", values, 250, 20)
    assert all(20 <= axis.to_pixel(value) <= 250 for value in [*values, *axis.ticks])
    assert 2 <= len(axis.ticks) <= 8


def test_sessions_without_a_mask_and_empty_masks_are_shown(tmp_path):
    no_mask, empty_mask = build_scan(has_mask=False), build_scan(1e-3)
    mixed = [no_mask, empty_mask, no_mask, build_scan(), no_mask]
    write_subject_page(tmp_path / "page.html", "", [build_section(mixed), build_section([empty_mask] * 2)])
    html = (tmp_path / "page.html").read_text()
    assert "Growth since Scan 2" in html
    assert html.count("No tumor mask") == 3


def test_a_preserved_volume_leaves_no_expansion_in_table_maps_or_page(tmp_path):
    Result("solver", {"preserve_tumor_volume": True}, 1.0, build_growing_scans()).save(tmp_path)
    *_, last = csv.DictReader((tmp_path / "growth.csv").read_text().splitlines())
    assert float(last["change_ml"]) > 5
    assert {value for name, value in last.items() if re.search("expansion|infiltration|regression", name)} == {""}
    assert not [*tmp_path.glob("*infiltration*"), *tmp_path.glob("*log_jacobian*")]
    page = (tmp_path / "report.html").read_text()
    assert "volume was preserved" in page
    assert STSR_REMARK in page
    assert re.search(r"Pushed: expansion</dt>\s*<dd><strong>.</strong> not measured <mark>preserved volume", page)
    assert '"infiltration":' not in page
