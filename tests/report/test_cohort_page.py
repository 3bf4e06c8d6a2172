"""The cohort's page in Chromium."""

import re
from base64 import b64decode
from dataclasses import replace
from io import BytesIO
from xml.etree import ElementTree

import numpy as np
import pytest
from browser_checks import assert_shown_as_text, assert_tables_are_printed, download_file, open_page, wrap_in_markup
from PIL import Image
from playwright.sync_api import expect
from synthetic_series import build_ellipsoid, build_growing_scans, build_growth_row, build_section

from regpipe.comparison.compare import Comparison
from regpipe.data.cohort import Date, SessionRecord, Subject
from regpipe.data.grouping.rules import GroupingRules
from regpipe.data.quality import Failure, QualityIssue
from regpipe.io.icbm import get_cropped_grid
from regpipe.pipeline.result import Result
from regpipe.report.cohort import CohortReport, write_cohort_page
from regpipe.report.cohort_maps import build_map_figures
from regpipe.report.provenance import RunProvenance
from regpipe.report.subject import write_subject_page

PROVENANCE = RunProvenance("1", GroupingRules(), {"solver": {}})
SUBJECT_NAMES = "#subjects tbody:visible th"


def build_subject(identifier, session_days, **fields):
    records = [SessionRecord(identifier, Date(day), session) for session, day in session_days.items()]
    return Subject(identifier, records, **fields)


def build_split_row(subject, expansion_ml, interval="g", **cells):
    volumes = {"first_tumor_ml": 110.5, "tumor_ml": 115.5 + expansion_ml, "change_ml": expansion_ml + 5}
    bounds = {"expansion_low_ml": expansion_ml - 1.5, "expansion_high_ml": expansion_ml + 1.5}
    return build_growth_row(
        subject, interval, expansion_ml=expansion_ml, net_infiltration_ml=5, **volumes | bounds | cells
    )


@pytest.fixture(scope="module")
def cohort_path(tmp_path_factory):
    """p10 has two intervals, p2 a flag, p3 a failure, and p4 only an excluded scan."""
    subjects = [build_subject(name, {"a": 0, "b": 100}) for name in ("p1", "p10", "p2", "p3", "p4")]
    rows = [
        build_split_row("p1", 9),
        build_split_row("p10", 30),
        build_split_row("p10", -4, "h"),
        build_growth_row("p2", first_tumor_ml=3, tumor_ml=4, change_ml=1, flags="new_cavity"),
        build_split_row("p3", 11),
    ]
    pages, failures = {row["subject"]: "subject.html" for row in rows}, [Failure("p3", "", "g", "ants", "no memory")]
    summary = [["Metric", *(f"method{n}" for n in range(10))], ["Dice", *(f"0.91{n} ± 0.01{n} *" for n in range(10))]]
    excluded, comparison = {subjects[4].records[0]: "too soon"}, Comparison(summary, [], [])
    report = CohortReport(subjects, PROVENANCE, excluded, rows, pages, failures, comparison)
    write_cohort_page(path := tmp_path_factory.mktemp("cohort") / "report.html", report)
    return path


def test_the_table_sorts_by_keyboard_with_missing_values_last(page, cohort_path):
    open_page(page, cohort_path)
    for heading, expected in (
        ("Expansion", "p10 p1 p3 p2 p4"),
        ("Expansion", "p10 p3 p1 p2 p4"),
        ("Patient", "p1 p2 p3 p4 p10"),
        ("Status", "p3 p4 p2 p1 p10"),
        ("Change", "p10 p2 p1 p3 p4"),
    ):
        page.get_by_role("button", name=heading).press("Enter")
        expect(page.locator(SUBJECT_NAMES)).to_have_text(expected.split())
    expect(page.locator("[aria-sort=ascending]")).to_have_text("Change ml")


def test_the_filter_for_attention_keeps_subjects_without_a_result(page, cohort_path):
    open_page(page, cohort_path)
    for status, expected in (("Needing attention", "p2 p3 p4"), ("No result", "p4"), ("Passed", "p1 p10")):
        page.get_by_label("Status").select_option(label=status)
        expect(page.locator(SUBJECT_NAMES)).to_have_text(expected.split())
    page.get_by_label("Status").select_option(label="All patients")
    for query, expected in (("P1", ["p1", "p10"]), ("new_cavity", ["p2"])):
        page.get_by_label("Find a patient").fill(query)
        expect(page.locator(SUBJECT_NAMES)).to_have_text(expected)
    expect(page.locator("#subjects tbody:visible td").nth(6)).to_have_text("\N{EN DASH} new cavity")
    expect(page.locator("#match-count")).to_have_text("1 of 5 shown")


def test_figures_are_printed_and_charts_methods_and_references_can_be_taken(page, cohort_path, tmp_path):
    open_page(page, cohort_path)
    assert "+28.5 to +31.5" in assert_tables_are_printed(page, tmp_path / "page.pdf")
    chart = ElementTree.fromstring(download_file(page, "expansion_infiltration.svg"))
    points = {
        link.find(".//{*}title").text: float(link.find(".//{*}circle").get("cy")) for link in chart.iterfind("{*}a")
    }
    assert points["p10: a → b"] < points["p3: a → b"] < points["p1: a → b"]
    assert "@article{nextflow,\n  author = {Di Tommaso, P. and Chatzou, M." in download_file(page, "references.bib")

    page.get_by_role("button", name="Copy with references").click()
    page.goto("about:blank")
    page.set_content("<textarea></textarea>")
    page.locator("textarea").press("Control+v")
    assert re.search(r"(?s)by Nextflow \[1\]\..*\n\[1\] Di Tommaso P", page.locator("textarea").input_value())


def test_a_map_shows_the_right_hemisphere_on_the_left_of_its_slice():
    focus = build_ellipsoid(get_cropped_grid().with_spacing(2), (40, 20, 30), 7)
    (figure,) = build_map_figures({"infiltration_frequency": focus.with_data(focus.data * np.float32(0.5))})
    pixels = np.asarray(Image.open(BytesIO(b64decode(figure.url.partition(",")[2]))), int)
    # z = 30 is the second slice of the second row. A slice's first pixel lies at x = 80, y = 79.
    assert np.argwhere(np.ptp(pixels, axis=2) > 50).mean(axis=0) == pytest.approx((192 + 59, 160 + 40), abs=1)
    assert figure.ticks == ["0", "0.25", "0.5"]


def test_markup_is_escaped(page, tmp_path):
    names = "subject session exclusion warning first other failed group method reason header cell statement tool source"
    text = {name: wrap_in_markup(name) for name in [*names.split(), "note", "link", "download"]}
    Image.new("RGB", (30, 20)).save(figure_path := tmp_path / '"><i class=injected>.png')
    subject = build_subject(text["subject"], {text["session"]: 0, "b": 9})
    subject.issues.append(QualityIssue("input", text["warning"], session="b"))
    report = CohortReport(
        [subject],
        replace(PROVENANCE, methods={"ants": {"tool": text["tool"]}}, sources={"brain": {text["source"]: 1}}),
        excluded={subject.records[0]: text["exclusion"]},
        growth_rows=[build_split_row(subject.identifier, 3, first_session=text["first"])],
        pages={subject.identifier: "javascript:alert(1)"},
        failures=[Failure(*map(text.get, ("other", "failed", "group", "method", "reason")))],
        comparison=Comparison([[text["header"]], [text["cell"]]], [text["statement"]], [figure_path]),
        input_issues=[QualityIssue("input", text["note"])],
        group_pages={subject.identifier: {text["link"]: "//example.invalid"}},
        downloads=[text["download"]],
    )
    write_cohort_page(tmp_path / "page.html", report)
    open_page(page, tmp_path / "page.html")
    assert_shown_as_text(page, text)
    urls = page.eval_on_selector_all("a", "(links) => links.map((a) => new URL(a.getAttribute('href'), location).href)")
    assert all(url.startswith(("file:///", "data:")) for url in urls)
    assert page.locator(".plots img").evaluate("(image) => image.naturalWidth") == 30


def test_pages_have_their_own_titles_link_both_ways_after_a_move_and_fit_a_phone(page, tmp_path):
    directory, name, scans = tmp_path / "results", "a" * 200, build_growing_scans()[:2]
    subject_page, group_page = "sub-a/report.html", "sub-a/groups/a #1%?/solver/report.html"
    write_subject_page(
        directory / subject_page, name, [build_section(scans)], parent_pages=[("Cohort", "../report.html")]
    )
    (directory / "sub-a/alignment.json").touch()
    Result("solver", {}, 1.0, scans).save((directory / group_page).parent)
    links = {"pages": {name: subject_page}, "group_pages": {name: {"group": group_page}}}
    write_cohort_page(directory / "report.html", CohortReport([build_subject(name, {"x": 3})], PROVENANCE, **links))
    page.set_viewport_size({"width": 360, "height": 700})
    open_page(page, directory.rename(tmp_path / "moved") / "report.html")
    page.get_by_text("1 group page").click()
    for link, heading in (("group", "a #1%?, solver"), ("sub-a", name), ("Cohort", "Cohort report"), (name, name)):
        page.get_by_role("link", name=link, exact=True).click()
        expect(page).to_have_title(f"{heading} · regpipe")
        expect(page.get_by_text("Research software, not a medical device")).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        policy = page.locator("[http-equiv=Content-Security-Policy]").get_attribute("content")
        assert re.sub(r"'sha256-.*?'", "hash", policy).startswith(
            "default-src 'none'; img-src data:; style-src hash; script-src hash;"
        )


def test_failures_come_first_and_are_truncated(page, tmp_path):
    first = build_subject("one", {"a": 100, "b": 150, "c": 500}, surgery_dates=[Date(140)])
    first.issues.append(QualityIssue("input", "an error is not a warning", "error", "b"))
    second = build_subject("two", {"a": 0}, issues=[QualityIssue("input", "blurred", session="a")])
    failures = [Failure("one", "", f"g{n}", "ants", "no memory" if n % 2 else f"error {n}") for n in range(30_000)]
    failures.append(Failure("one", "c", "", "", "unreadable"))
    excluded, pages = {first.records[1]: "too soon"}, {"two": "two.html"}
    report = CohortReport([first, second, Subject("three")], PROVENANCE, excluded, pages=pages, failures=failures)
    write_cohort_page(path := tmp_path / "page.html", report)
    open_page(page, path)
    assert path.stat().st_size < 100_000
    assert page.locator("section").first.get_attribute("id") == "failures"
    expect(page.locator(".figures strong")).to_have_text(["3", "4", "1", "2", "0", "1"])
    expect(page.locator("#failures li")).to_contain_text(["unreadable", "15,000"])
    expect(page.locator("#failures")).to_contain_text("Not shown: 14,902 failures")
    expect(page.locator(".status")).to_have_text(["30,001 failures, No result, Excluded scans", "Warning", "No result"])
    expect(page.locator(".remarks li")).to_have_text(
        ["c failed: unreadable", "b is excluded: too soon", "a has a warning: blurred"]
    )
    row = page.locator("#subjects tbody").first
    assert row.locator("rect.surgery").get_attribute("x") == "10.0%"
    assert row.locator("circle.excluded").get_attribute("cx") == "12.5%"
    assert row.locator("circle.failed").get_attribute("cx") == "100.0%"
