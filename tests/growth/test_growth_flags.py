"""The `flags` column of growth.csv, and the figures that each flag invalidates."""

import csv
import json
from dataclasses import replace

import pytest
from growth_phantom import (
    COARSE_GRID,
    SECOND_CENTER,
    TUMOR_CENTER,
    build_scan,
    get_ball_ml,
    get_components,
    make_ball,
    make_expansion,
)

from regpipe.data.quality import QualityIssue
from regpipe.data.registration import Registration
from regpipe.growth.measure import measure_growth
from regpipe.pipeline.result import Result

select_ventricle = make_ball(12, SECOND_CENTER)


def build_session_scan(tumor_radius, *arguments, **options):
    return build_scan(make_ball(tumor_radius), *arguments, **{"csf": select_ventricle, "grid": COARSE_GRID} | options)


def add_fluid(scan, radius):
    """A copy whose image has the intensity of CSF within `radius` of the tumor's center."""
    image = scan.session.image
    fluid = make_ball(radius, TUMOR_CENTER)(image.grid.get_points().reshape(3, -1)).reshape(image.grid.shape)
    return replace(scan, session=replace(scan.session, image=image.with_data(image.data * ~fluid + 0.1 * fluid)))


@pytest.fixture(scope="module")
def growing_scans():
    return [build_session_scan(10), build_session_scan(13, make_expansion(10, 12))]


def test_a_valid_series_has_no_flag(growing_scans):
    unrelated = QualityIssue("contrast", "t1 is not matched")
    (growth,) = measure_growth(Registration("solver", {}, 0, growing_scans, (unrelated,)))
    assert growth.flags == ()
    assert None not in get_components(growth)


@pytest.mark.parametrize(
    ("method", "provenance", "flag"),
    [("affine", {}, "no_deformation"), ("solver", {"preserve_tumor_volume": True}, "preserved_volume")],
)
def test_a_method_without_mass_effect_has_no_split_or_shifts(growing_scans, method, provenance, flag):
    (growth,) = measure_growth(Registration(method, provenance, 0, growing_scans))
    assert growth.flags == (flag,)
    assert {*get_components(growth), *growth.shifts_mm, growth.midline_shift_mm, growth.displaced_ml} == {None}
    assert growth.infiltration is growth.log_jacobian is None
    assert growth.change_ml == pytest.approx(get_ball_ml(13) - get_ball_ml(10), rel=0.05)


def test_a_truncated_tumor_invalidates_only_the_rows_of_its_session(growing_scans):
    issue = QualityIssue("coverage", "truncated", session="scan 2")
    truncated, valid = measure_growth(Registration("solver", {}, 0, [*growing_scans, growing_scans[1]], (issue,)))
    assert (truncated.flags, valid.flags) == (("coverage",), ())
    assert {truncated.tumor_ml, truncated.change_ml, *get_components(truncated)} == {None}
    assert truncated.first_tumor_ml == valid.first_tumor_ml == pytest.approx(get_ball_ml(10), rel=0.05)


def test_sagittal_slices_invalidate_only_the_midline_shift(growing_scans):
    issue = QualityIssue("sagittal_slices", "its slices are too far apart", session="scan 1")
    (growth,) = measure_growth(Registration("solver", {}, 0, growing_scans, (issue,)))
    assert (growth.flags, growth.midline_shift_mm) == (("sagittal_slices",), None)
    assert None not in (growth.displaced_ml, *get_components(growth))


def test_an_undeclared_resection_reaches_table_manifest_and_page(tmp_path):
    scan = build_session_scan(16)
    scan = replace(scan, deformation=replace(scan.deformation, inverse=scan.deformation.forward))  # the identity
    Result("solver", {}, 0, [scan, add_fluid(scan, 13)]).save(tmp_path)
    (row,) = csv.DictReader((tmp_path / "growth.csv").read_text().splitlines())
    assert (row["flags"], row["expansion_ml"], row["net_infiltration_ml"]) == ("new_cavity", "", "")
    (issue,) = json.loads((tmp_path / "result.json").read_text())["issues"]
    assert (issue["check"], issue["session"]) == ("new_cavity", "scan 2")
    assert "as after a resection" in (tmp_path / "report.html").read_text()


def test_an_old_cavity_and_new_necrosis_are_no_resection():
    with_cavity = add_fluid(build_session_scan(16), 13)
    necrotic = add_fluid(build_session_scan(19, make_expansion(14, 17)), 11)
    for scans in ([with_cavity, with_cavity], [build_session_scan(14), necrotic]):
        assert measure_growth(Registration("solver", {}, 0, scans))[0].flags == ()


def test_a_resection_flags_every_row_that_spans_it_even_after_the_cavity_is_filled():
    scan = build_session_scan(16)
    growths = measure_growth(Registration("solver", {}, 0, [scan, scan, add_fluid(scan, 13), scan]))
    assert [growth.flags for growth in growths] == [(), ("new_cavity",), ("new_cavity",)]


def test_a_sulcus_that_reopens_in_a_shrinking_tumor_is_no_resection():
    def select_csf(points):
        return select_ventricle(points) | (make_ball(20)(points) & (abs(points[2] - TUMOR_CENTER[2]) < 2.2))

    scans = [build_session_scan(20), build_session_scan(4, csf=select_csf)]
    assert measure_growth(Registration("solver", {}, 0, scans))[0].flags == ()


def test_no_growth_is_measured_across_a_declared_surgery(growing_scans):
    assert measure_growth(Registration("solver", {}, 0, growing_scans, across_surgery=True)) == []


def test_csf_without_contrast_is_flagged():
    scan = build_session_scan(10, csf_intensity=3)
    assert measure_growth(Registration("solver", {}, 0, [scan, scan]))[0].flags == ("csf_contrast",)


def test_masks_from_different_sources_are_flagged():
    sources = ("HD-GLIO 1.5", "HD-GLIO 1.5", "corrected", "supplied")
    scans = [build_session_scan(10, sources={"tumor": source}) for source in sources]
    growths = measure_growth(Registration("solver", {}, 0, scans))
    assert [growth.flags for growth in growths] == [(), (), ("mask_source",)]
    assert growths[-1].change_ml == 0
