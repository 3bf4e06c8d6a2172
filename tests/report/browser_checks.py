"""What the tests of both pages check in the browser."""

import re
import shutil
import subprocess
from itertools import combinations
from xml.etree import ElementTree

from playwright.sync_api import expect
from requirements import report_unavailable


def open_page(page, path):
    page.goto(path.as_uri())
    wait_until_drawn(page)


def wait_until_drawn(page):
    expect(page.locator("[aria-busy=true]")).to_have_count(0, timeout=60_000)


def wrap_in_markup(name):
    return f"""</script></title>'"><i class=injected>{name}</i>&amp;{{{{ 1 }}}}"""


def assert_shown_as_text(page, names):
    text = page.locator("body").text_content()
    assert [name for name in names if wrap_in_markup(name) not in text] == []
    assert page.locator(".injected").count() == 0


def download_file(page, name):
    with page.expect_download() as download:
        page.get_by_role("link", name=name).first.click()
    assert download.value.suggested_filename == name
    return download.value.path().read_text()


def assert_tables_are_printed(page, path):
    """The PDF has each number of each table at least as often as the screen, and no word overlaps another."""
    if not shutil.which("pdftotext"):
        report_unavailable("pdftotext is not on the PATH")
    numbers = re.findall(r"\d+\.\d+", " ".join(page.locator("td").all_text_contents()))
    page.pdf(path=path, format="A4")
    document = ElementTree.fromstring(subprocess.check_output(["pdftotext", "-bbox", path, "-"]))
    printed = re.findall(r"\d+\.\d+", text := " ".join(document.itertext()))
    assert numbers
    assert [number for number in set(numbers) if printed.count(number) < numbers.count(number)] == []
    for sheet in document.iterfind(".//{*}page"):
        boxes = [(word.text, *map(float, word.attrib.values())) for word in sheet]
        assert not [(first, second) for first, second in combinations(boxes, 2) if _have_overlap(first[1:], second[1:])]
    return " ".join(text.split())


def _have_overlap(first, second):
    """Of (left, top, right, bottom) boxes in points. Those of adjacent lines include their leading."""
    width, height = (min(first[axis + 2], second[axis + 2]) - max(first[axis], second[axis]) for axis in (0, 1))
    return width > 1 and height > 3
