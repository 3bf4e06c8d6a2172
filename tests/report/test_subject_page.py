"""A subject's page in Chromium."""

import re
from base64 import b64decode
from dataclasses import replace
from io import BytesIO
from xml.etree import ElementTree

import numpy as np
import pytest
from browser_checks import (
    assert_shown_as_text,
    assert_tables_are_printed,
    download_file,
    open_page,
    wait_until_drawn,
    wrap_in_markup,
)
from phantom import build_rigid_affine
from PIL import Image
from playwright.sync_api import expect
from synthetic_series import (
    GRID,
    MARKER,
    build_ellipsoid,
    build_growing_scans,
    build_oblique_grid,
    build_scan,
    build_section,
    remove_from_brain_mask,
)

from regpipe.comparison.metrics.group import Metric
from regpipe.data.label_schemes import LABEL_SCHEMES
from regpipe.data.quality import QualityIssue
from regpipe.pipeline.result import Result
from regpipe.report.subject import write_subject_page

SERIALIZE_PANE = """(figure) => figure.querySelector("canvas").toDataURL() + figure.querySelector("svg").innerHTML"""


@pytest.fixture(scope="module")
def subject_path(tmp_path_factory):
    """A saved result with two contrasts, two compartments and a flag."""

    def add_inputs(scan):
        session, tumor = scan.session, scan.session.tumor_mask
        labels = tumor.with_data(tumor.data * (1 + build_ellipsoid(GRID, MARKER, 6).data.astype("i4")))
        t2 = session.image.with_data((300 - session.image.data) * session.brain_mask.data)
        session = replace(session, secondary_images={"t2": t2}, coregistered=frozenset(["t2"]))
        return replace(scan, session=session.with_tumor_labels(labels, LABEL_SCHEMES["hd-glio"]))

    issues = (QualityIssue("sagittal_slices", "its slices are 5 mm apart", session="m12"),)
    result = Result("solver", {}, 1.0, list(map(add_inputs, build_growing_scans())), issues)
    return result.save(tmp_path_factory.mktemp("result")).with_name("report.html")


def open_sections(page, tmp_path, *sections):
    write_subject_page(tmp_path / "page.html", "", sections)
    open_page(page, tmp_path / "page.html")


def read_panes(page):
    """The before and after panes, once they are up to date."""
    wait_until_drawn(page)
    return page.eval_on_selector_all(".panes figure", f"(figures) => figures.map({SERIALIZE_PANE})")


def read_channel(figure, channel=0):
    url = figure.locator("canvas").evaluate("(canvas) => canvas.toDataURL()")
    return np.asarray(Image.open(BytesIO(b64decode(url.partition(",")[2]))), int)[..., channel]


def read_outline(figure, name):
    """(n, 2) rows and columns of the canvas."""
    path = figure.locator(f"path.{name}").get_attribute("d")
    return np.array(re.findall(r"M([\d.]+),([\d.]+)", path), float)[:, ::-1]


def measure_outline(figure, name):
    """The center's column, and the width."""
    columns = read_outline(figure, name)[:, 1]
    return (columns.min() + columns.max()) / 2, np.ptp(columns)


def test_each_key_changes_what_is_drawn(page, subject_path):
    open_page(page, subject_path)
    page.locator(".panes").focus()
    states = [read_panes(page)]
    for key in ("ArrowUp", "o", "o", "o", "ArrowLeft", "c", "t", "+", "p", "p"):
        page.keyboard.press(key)
        states.append(read_panes(page))
    assert len({after for _, after in states}) == len(states)
    for key in ("p", "-", "t", "c", "o", "o", "ArrowRight", "ArrowDown"):
        page.keyboard.press(key)
    assert read_panes(page) == states[0]
    page.keyboard.press("Space")
    expect(page.locator(".panes output").first).to_contain_text("m00")


def test_after_each_click_the_keys_still_act_on_the_viewer(page, subject_path):
    open_page(page, subject_path)
    states, viewer, position = [read_panes(page)], page.locator(".viewer"), page.locator("[name=position]")
    for control, offset in (
        *((viewer.get_by_text(text, exact=True), None) for text in ("Jacobian", "m06", "Coronal", "T2", "Enhancing")),
        *((viewer.get_by_label(name, exact=True), {"x": 60, "y": 5}) for name in ("Brightness", "Zoom")),
        (viewer.locator(".panes"), None),
    ):
        control.click(position=offset)
        states.append(read_panes(page))
        expect(viewer.locator(".panes")).to_be_focused()
        clicked_position = position.text_content()
        page.keyboard.press("ArrowUp")
        expect(position).not_to_have_text(clicked_position)
        page.keyboard.press("ArrowDown")
        assert read_panes(page) == states[-1]
    assert len({after for _, after in states}) == len(states)


def test_the_wheel_scrolls_the_page_unless_a_modifier_is_held(page, subject_path):
    open_page(page, subject_path)
    page.locator(".panes").click()
    figure, position = page.locator("[data-stage=after]"), page.locator("[name=position]")
    page.keyboard.down("Shift")
    before = position.text_content()
    page.mouse.wheel(0, -100)
    expect(position).not_to_have_text(before)
    page.keyboard.up("Shift")

    width = measure_outline(figure, "whole_tumor")[1]
    page.keyboard.down("Control")
    for step in range(1, 5):
        page.mouse.wheel(0, -100)
        expect(page.get_by_label("Zoom")).to_have_value(f"{step / 4:g}")
    page.keyboard.up("Control")
    wait_until_drawn(page)
    column, zoomed_width = measure_outline(figure, "whole_tumor")
    assert zoomed_width == pytest.approx(2 * width, rel=0.05)

    box = figure.locator("canvas").bounding_box()
    page.mouse.move(box["x"] + 100, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 140, box["y"] + 100)
    page.mouse.up()
    panes = read_panes(page)
    assert measure_outline(figure, "whole_tumor")[0] == pytest.approx(column + 40 * 256 / box["width"], abs=1)
    assert page.evaluate("scrollY") == 0
    page.mouse.wheel(0, 200)
    page.wait_for_function("() => scrollY > 0")
    assert read_panes(page) == panes


def test_a_right_anterior_superior_marker_is_drawn_top_left_for_any_grid_and_head_position(page, tmp_path):
    grids = [GRID, build_oblique_grid((1, 0, 2), (-1, 1, -1)), build_oblique_grid((0, 2, 1), (-1, 1, 1))]
    affine = build_rigid_affine((0, 0, 170), (40, 0, 5))
    sections = [build_section([build_scan(grid=grid), build_scan(grid=grid, affine=affine)]) for grid in grids]
    open_sections(page, tmp_path, *sections)
    for viewer in page.locator(".viewer").all():
        viewer.get_by_text("None", exact=True).click()
        for plane, edges in (("Axial", "RLAP"), ("Coronal", "RLSI"), ("Sagittal", "APSI")):
            viewer.get_by_text(plane).click()
            wait_until_drawn(page)
            figure = viewer.locator("[data-stage=after]")
            centroid = np.argwhere(read_channel(figure) > 190).mean(axis=0)
            assert (centroid < 118).all()
            assert centroid + 0.5 == pytest.approx(read_outline(figure, "whole_tumor").mean(axis=0), abs=2.5)
            expect(figure.locator(".left, .right, .top, .bottom")).to_have_text(list(edges))
        expect(viewer.locator("[name=position]")).to_contain_text("right of")


def test_overlays_show_growth_in_the_legend_color_and_subtraction_cancels_what_is_registered(page, tmp_path):
    open_sections(page, tmp_path, build_section([build_scan(scale=scale, has_mask=False) for scale in (1, 1.15)]))
    before, after = page.locator(".panes figure").all()
    for choice in ("Scan 2", "Jacobian"):
        page.locator(".choices").get_by_text(choice).click()
    wait_until_drawn(page)
    expect(page.get_by_text("2 grew (+)")).to_be_visible()
    gradient = page.locator(".colorbar.jacobian").evaluate("(colorbar) => getComputedStyle(colorbar).backgroundImage")
    assert gradient.endswith("(255, 59, 48))")
    assert (
        np.sum(read_channel(before) - read_channel(before, 2))
        == 0
        < np.sum(read_channel(after) - read_channel(after, 2))
    )

    page.get_by_text("Subtract first").click()
    expect(page.get_by_text("This visit minus Scan 1")).to_be_visible()
    before_count, after_count = (np.count_nonzero(read_channel(pane) > 170) for pane in (before, after))
    assert after_count < 0.3 * before_count  # the marker's misaligned rim


def test_the_viewer_opens_on_a_hole_in_a_brain_mask_and_its_tile_leads_back_there(page, tmp_path):
    scans = [build_scan(), remove_from_brain_mask(build_scan(), (-12, -10, -10), 16), build_scan()]
    open_sections(page, tmp_path, build_section(scans))
    figure, states = page.locator("[data-stage=before]"), read_panes(page)
    expect(figure.locator("output")).to_have_text("Scan 2")
    expect(page.locator("[name=position]")).to_contain_text("below")
    points = read_outline(figure, "brain")
    assert np.linalg.norm(points - 128, axis=1).min() < 20  # the brain's surface is 80 pixels from the center
    assert read_channel(figure)[140:170, 140:170].max() > 50  # tissue is shown inside the hole

    page.locator(".panes").press("ArrowLeft")
    page.locator(".panes").press("p")
    page.get_by_role("button", name=re.compile(r"Brain mask: 1\d ml differ")).press("Enter")
    expect(page.locator(".panes")).to_be_focused()
    assert read_panes(page)[0] == states[0]


def test_noncorrespondence_is_outlined_where_it_lies_and_never_called_tumor(page, tmp_path):
    scan = build_scan(scale=1.2, has_mask=False)
    deformation = replace(scan.deformation, noncorrespondence=build_ellipsoid(GRID, 1.2 * MARKER, 14))
    open_sections(page, tmp_path, build_section([scan, replace(scan, deformation=deformation)]))
    expect(page.locator(".viewer").get_by_text("Tissue excluded as a likely lesion")).to_be_visible()
    assert page.locator(".whole_tumor, .other_tumor, .infiltration").count() == 0
    before, after = (measure_outline(pane, "noncorrespondence")[1] for pane in page.locator(".panes figure").all())
    assert before / after == pytest.approx(1.2, abs=0.07)


def test_what_a_session_lacks_is_named(page, tmp_path):
    first, second, _ = build_growing_scans()
    contrasts = {"secondary_images": {"t1": first.session.image}, "coregistered": frozenset(["t1"])}
    second = replace(second, session=replace(second.session, **contrasts))
    last = build_scan(has_mask=False, sources={"brain": "corrected"})
    open_sections(page, tmp_path, build_section([first, second, last]))
    expect(page.locator(".metadata").last).to_contain_text(re.compile(r"ml \(corrected\)\s+No tumor mask"))
    page.locator(".panes").press("c")
    remarks = page.get_by_text("this visit has no tumor mask"), page.locator(".panes .missing").first
    for remark in remarks:
        expect(remark).to_be_visible()
    page.locator(".panes").press("ArrowLeft")
    for remark in remarks:
        expect(remark).to_be_hidden()


def test_every_table_is_printed_and_each_table_and_chart_downloads(page, subject_path, tmp_path):
    open_page(page, subject_path)
    text = assert_tables_are_printed(page, tmp_path / "page.pdf")
    assert "its slices are 5 mm apart" in text
    expect(page.locator(".figures .card").last).to_contain_text("not measured sagittal slices")
    links = page.locator(".download").all_text_contents()
    assert {name for name in links if name.endswith(".csv")} == {
        path.name for path in subject_path.parent.glob("*.csv")
    }
    assert download_file(page, "growth.csv") == subject_path.with_name("growth.csv").read_text()
    chart_text = "".join(ElementTree.fromstring(download_file(page, "volumes.svg")).itertext())
    assert re.search(r"Enhancing, m06 \(day\s180\)", chart_text)


def test_markup_is_escaped(page, tmp_path):
    name, sources = "/private/<b class=injected>\udcff.nii", {"brain": wrap_in_markup("tool")}
    scan = build_scan(label=wrap_in_markup("session"), name=name, sources=sources)
    metrics, issue = (
        [Metric("dice", wrap_in_markup("label"), None, None)],
        QualityIssue("scale", wrap_in_markup("issue")),
    )
    links = [(wrap_in_markup("parent"), "javascript:alert(1)")]
    section, notes = build_section([scan] * 2, metrics, (issue,)), [wrap_in_markup("note")]
    write_subject_page(tmp_path / "page.html", wrap_in_markup("title"), [section], notes=notes, parent_pages=links)
    open_page(page, tmp_path / "page.html")
    expect(page.locator(".panes output")).to_have_text([wrap_in_markup("session")] * 2)
    assert_shown_as_text(page, ["tool", "label", "title", "note", "issue", "parent"])
    assert page.locator(".brand a").evaluate("(link) => link.protocol") == "file:"
    assert wrap_in_markup("session") in "".join(ElementTree.fromstring(download_file(page, "growth.svg")).itertext())
    assert not re.search(r"private|\.nii", page.content())
