"""Fixtures for tests in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        missing = pytest.fail if os.environ.get("BERTHD_REQUIRE_BROWSER") == "1" else pytest.skip
        missing("the page's tests need Chromium on PATH: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """It fails the test on a script's error, a breach of the content policy, or a request to another place."""
    opened, faults = browser.new_page(), []
    opened.set_default_timeout(60_000)
    opened.on("pageerror", lambda error: faults.append(error))
    opened.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
    opened.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield opened
    opened.close()
    assert faults == []


def text_of(page):
    return expect(page.locator("main"))
