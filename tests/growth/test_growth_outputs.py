"""The growth maps and growth.csv."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from growth_phantom import (
    COARSE_GRID,
    MEAN_GRID,
    build_scan,
    get_ball_ml,
    make_ball,
    make_expansion,
    measure_scans,
)

from regpipe.comparison.metrics.group import compute_group_metrics
from regpipe.data.cohort import Date
from regpipe.data.registration import Registration
from regpipe.growth.measure import measure_growth
from regpipe.growth.table import GROWTH_COLUMNS, write_growth


def test_maps_are_consistent_across_grids():
    (growth,) = measure_scans(
        build_scan(make_ball(9)), build_scan(make_ball(15), make_expansion(9, 11, spread_radius=14))
    )
    box = (slice(35, 50), slice(30, 55), slice(50, 80))
    for full, cropped in zip(
        growth.model.compute_maps(MEAN_GRID), growth.model.compute_maps(MEAN_GRID.crop(box)), strict=True
    ):
        assert np.mean(abs(cropped.data - full.data[box]) > 1e-4) < 1e-3
    coarse_ml = growth.model.compute_maps(COARSE_GRID).infiltration.nonzero_ml
    assert coarse_ml == pytest.approx(growth.infiltration.nonzero_ml, rel=0.06)
    assert not growth.model.compute_maps(MEAN_GRID.crop((slice(0, 20),) * 3)).infiltration.data.any()


def test_the_table_has_a_row_for_each_later_session(tmp_path):
    sessions = [
        (make_ball(8), "007", Date(100)),
        (None, "b", Date(100)),
        (make_ball(9), None, None),
        (make_ball(12), "d", Date(830)),
    ]
    result = Registration(
        "given", {}, 0, [build_scan(t, grid=COARSE_GRID, label=label, date=date) for t, label, date in sessions]
    )
    write_growth(tmp_path / "growth.csv", result, measure_growth(result))
    rows = list(csv.DictReader((tmp_path / "growth.csv").read_text().splitlines()))
    assert tuple(rows[0]) == GROWTH_COLUMNS
    assert [[row[name] for name in GROWTH_COLUMNS[:5]] for row in rows] == [
        ["1", "2", "007", "b", "0"],
        ["1", "3", "007", "", ""],
        ["1", "4", "007", "d", "730"],
    ]
    assert rows[0]["expansion_ml"] == rows[0]["midline_shift_mm_per_year"] == rows[1]["change_ml_per_year"] == ""
    assert float(rows[2]["infiltration_ml_per_year"]) == pytest.approx((get_ball_ml(12) - get_ball_ml(8)) / 2, rel=0.05)


def test_metrics_and_growth_give_a_hollow_tumor_the_same_volume():
    scan = build_scan(lambda points: make_ball(14)(points) & ~make_ball(8)(points), grid=COARSE_GRID)
    scan = replace(scan, deformation=replace(scan.deformation, inverse=scan.deformation.forward))  # the identity
    result = Registration("given", {}, 0, [scan, scan])
    (volume_ml,) = {metric.value for metric in compute_group_metrics(result) if metric.metric == "tumor_ml"}
    assert volume_ml == measure_growth(result)[0].tumor_ml == pytest.approx(get_ball_ml(14), rel=0.03)
