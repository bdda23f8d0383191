"""The status page, in headless Chromium."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.objects import node, pod
from tests.support.showcase import MARKUP, serving, showcase

VIEWS = {
    "": "Node shared-2 offers no batch capacity",
    "nodes": "spare-1",
    "nodes/telco-1": "Zone 1",
    "nodes/shared-1": "Batch CPU: 14",
    "nodes/shared-2": "its usage report is 2h",
    "queues": "4 guaranteed · 6 maximum",
    "queues/root.search": "The share is",
    "pending": "telco/upf-2",
    "pods/telco/upf-2": "zone 0 free: cpu 2",
    "pods/lab/train-1": "It was preempted on team-1 by search/index-0",
    "pods/shop/web-2": "The policy pack moved it off web-2",
    "timeline": "search/index-0 preempted 1 pod on team-1",
    "events": "Preempted by uid-index-0",
}

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        missing = pytest.fail if os.environ.get("BERTHD_REQUIRE_BROWSER") == "1" else pytest.skip
        missing("the page's tests need Chromium on PATH: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def daemon(browser, tmp_path_factory):
    with showcase(tmp_path_factory.mktemp("daemon")) as running:
        yield running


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


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "dark")])
def test_every_view_has_a_url_and_fits_the_window(page, daemon, width, scheme):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    for view, text in VIEWS.items():
        page.goto(f"{daemon.url}/#/{view}")
        text_of(page).to_contain_text(text)
        text_of(page).not_to_contain_text(re.compile(r"undefined|NaN|\bnull\b|\[object"))
        assert page.evaluate("document.documentElement.scrollWidth") <= width, view
    assert page.locator("html").get_attribute("data-theme") == scheme


def test_the_three_questions_take_two_clicks(page, daemon):
    for clicks, answer in (
        (("Pending", "telco/upf-2"), "free cpu in zone 0: 2, zone 1: 2"),
        (("Timeline", "lab/train-1"), "It was preempted on team-1 by search/index-0"),
        (("Nodes", "shared-1"), "40% of capacity"),
    ):
        page.goto(daemon.url)
        for name in clicks:
            page.get_by_role("link", name=name, exact=True).first.click()
        text_of(page).to_contain_text(answer)


def test_cores_are_coloured_by_owner(page, daemon):
    page.goto(f"{daemon.url}/#/nodes/telco-1")
    expect(page.locator('.cores [title="telco/upf-0"]')).to_have_text(["2", "3", "4", "5"])
    expect(page.locator('.cores [title="reserved"]')).to_have_text(["0", "1", "8", "9"])


def test_markup_stays_text(page, daemon):
    for view in ("nodes/spare-1", "pending", "pods/shop/odd-0"):
        page.goto(f"{daemon.url}/#/{view}")
        expect(page.locator("h1")).to_contain_text(view.rpartition("/")[2], ignore_case=True)
        text_of(page).to_contain_text(MARKUP.partition("\x1b")[0])
        assert page.locator("main img").count() == 0


def test_the_keyboard_finds_and_opens_nodes(page, daemon):
    page.goto(f"{daemon.url}/#/nodes")
    text_of(page).to_contain_text("7 nodes")
    page.get_by_label("Group by label").focus()
    for key in ("Tab", "End", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator(".tip")).to_contain_text("web-1")
    page.keyboard.press("Enter")
    expect(page).to_have_url(f"{daemon.url}/#/nodes/web-1")
    page.keyboard.type("/telco/upf-3\n")
    text_of(page).to_contain_text("There is no pod 'telco/upf-3'; did you mean telco/upf-")


def test_filters_are_in_the_url_and_keep_the_focus(page, daemon):
    page.goto(f"{daemon.url}/#/nodes")
    field = page.get_by_label("Labels")
    field.fill("pool in (web")
    text_of(page).to_contain_text("Cannot read the label selector")
    field.press(")")
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(field).to_be_focused()
    page.reload()
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(field).to_have_value("pool in (web)")


def test_it_follows_the_daemon_and_says_when_that_is_silent_or_gone(page, tmp_path):
    banner = page.locator("#banner")
    with serving(tmp_path, "") as daemon:
        page.clock.install()
        page.goto(f"{daemon.url}/#/pending")
        text_of(page).to_contain_text("No pod is waiting")
        daemon.post("/v1/objects", [pod("late")])
        text_of(page).to_contain_text("default/late")
        daemon.freeze()
        page.clock.fast_forward(20_000)
        expect(banner).to_contain_text("This data is old")
        daemon.thaw()
        expect(banner).to_be_hidden()
    page.clock.fast_forward(3000)
    expect(banner).to_contain_text(f"The daemon at 127.0.0.1:{daemon.port} does not answer. What you see is from")
    text_of(page).to_contain_text("default/late")


def test_a_repeated_answer_shows_its_age_without_an_alarm(page, daemon):
    page.route("**/v1/queues*", lambda route: route.fulfill(json=route.fetch().json(), headers={"Age": "40"}))
    page.goto(f"{daemon.url}/#/queues")
    expect(page.locator("#pulse")).to_have_text(re.compile(r"\d+s old"))
    expect(page.locator("#banner")).to_be_hidden()
    page.unroute_all(behavior="ignoreErrors")


def test_it_asks_for_a_token(page, tmp_path):
    token = "a-token-of-a-good-length-for-reading"
    (tmp_path / "token").write_text(token)
    access = 'anonymous = []\n[[server.clients]]\nrights = ["read"]\ntoken_file = "token"'
    with serving(tmp_path, "", server=access) as daemon:
        page.goto(f"{daemon.url}/#/nodes")
        for typed, shown in (("wrong", "That token was not accepted"), (token, "The cluster has no nodes")):
            page.get_by_label("Token").fill(typed)
            page.keyboard.press("Enter")
            text_of(page).to_contain_text(shown)


def test_5000_nodes_fit_on_one_screen(page, tmp_path):
    with serving(tmp_path, "") as daemon:
        daemon.post("/v1/objects", [*(node(f"n{i:04}") for i in range(5000)), pod("busy", 8, on="n4321")])
        page.goto(f"{daemon.url}/#/nodes?order=highest")
        text_of(page).to_contain_text("5,000 nodes")
        assert page.locator("canvas").bounding_box()["height"] < 600
        assert page.locator("main *").count() < 2000
        page.locator("canvas").click(position={"x": 2, "y": 2})
        expect(page).to_have_url(f"{daemon.url}/#/nodes/n4321")
