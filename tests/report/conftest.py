import re
import shutil

import pytest
from playwright.sync_api import sync_playwright
from requirements import report_unavailable

DISABLED_FEATURES = "gpu", "quic", "background-networking", "component-update", "sync"


@pytest.fixture(scope="module")
def tab():
    if not (chromium := shutil.which("chromium")):
        report_unavailable("chromium is not on the PATH")
    with sync_playwright() as playwright:
        arguments = ["--no-first-run", *(f"--disable-{feature}" for feature in DISABLED_FEATURES)]
        browser = playwright.chromium.launch(executable_path=chromium, args=arguments)
        yield browser.new_context(offline=True).new_page()
        browser.close()


@pytest.fixture
def page(tab):
    """Fails the test if a page requests anything but another page or a download, or if the console gets a message."""
    errors = []
    listeners = {
        "request": lambda request: re.match(r"data:|file:.*\.(html|csv)", request.url) or errors.append(request.url),
        "console": lambda message: errors.append(message.text),
        "pageerror": lambda error: errors.append(error),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1200, "height": 900})
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not errors
