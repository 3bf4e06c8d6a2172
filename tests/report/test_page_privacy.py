"""Pages show no face, no file name and no calendar date."""

import datetime
import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from synthetic_series import GRID, RADII, build_ellipsoid, build_scan, build_section, build_viewer, sample_layer

from regpipe.data.cohort import Date, SessionRecord, Subject
from regpipe.data.grouping.rules import GroupingRules
from regpipe.report.cohort import CohortReport, write_cohort_page
from regpipe.report.provenance import RunProvenance
from regpipe.report.subject import write_subject_page


def parse_date(text):
    return Date(datetime.date.fromisoformat(text).toordinal(), is_calendar_date=True)


def read_text(path):
    """Without the embedded images, whose base64 can contain any digits."""
    return re.sub(r"base64,[\w+/=]+|sha256-[\w+/=]+", "", path.read_text())


def test_tissue_is_shown_about_5_mm_outside_a_brain_mask_that_is_too_small_in_every_contrast():
    grid = GRID.with_spacing(1.5)
    scan, t2 = (build_scan(has_mask=False, grid=image_grid) for image_grid in (grid, grid.with_spacing(2)))
    contrasts = {"secondary_images": {"t2": t2.session.image}, "coregistered": frozenset(["t2"])}
    session = replace(scan.session, brain_mask=build_ellipsoid(grid, 0, RADII - 12), **contrasts)
    data = build_viewer(build_section([replace(scan, session=session)] * 2))
    layers = data["sessions"][0]
    distances_mm = ndimage.distance_transform_edt(sample_layer(data, layers["masks"]["brain"]) < 128)
    for contrast in ("flair", "t2"):
        levels = sample_layer(data, layers["images"][contrast])
        assert np.median(levels[(distances_mm > 2) & (distances_mm <= 3)]) > 80
        assert np.percentile(levels[(distances_mm > 7) & (distances_mm < 10)], 99) < 20  # the rest is JPEG's ringing


@pytest.mark.parametrize(("first_date", "expected"), [(None, ["0", "366"]), (parse_date("2019-03-04"), ["10", "376"])])
def test_a_subject_page_shows_days_since_the_first_scan_and_no_file_name(tmp_path, first_date, expected):
    scans = [
        build_scan(has_mask=False, name="/data/jane_doe.nii", date=parse_date(text))
        for text in ("2019-03-14", "2020-03-14")
    ]
    write_subject_page(tmp_path / "page.html", "", [build_section(scans)], first_date=first_date)
    html = read_text(tmp_path / "page.html")
    assert re.findall(r"<h4>Scan \d \(day\s(\d+)\)</h4>", html) == expected
    assert not re.search("2019|2020|jane", html)


def test_the_cohort_page_shows_scans_and_surgeries_in_days_since_the_first_scan(tmp_path):
    records = [SessionRecord("p", parse_date("2019-03-14"), "a"), SessionRecord("p", parse_date("2019-04-14"), "b")]
    report = CohortReport([Subject("p", records, [parse_date("2019-03-04")])], RunProvenance("1", GroupingRules()))
    write_cohort_page(tmp_path / "page.html", report)
    html = read_text(tmp_path / "page.html")
    assert re.findall(r"<title>([^<]*day[^<]*)</title>", html) == [
        "Surgery, day \N{MINUS SIGN}10",
        "a, day 0",
        "b, day 31",
    ]
    assert "2019" not in html
