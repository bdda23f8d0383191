"""The status page, in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import text_of
from tests.support.objects import node, pod
from tests.support.showcase import MARKUP, serving, showcase, write_files

VIEWS = {
    "": "Node shared-2 offers no batch capacity",
    "nodes": "spare-1",
    "nodes/telco-1": "Zone 1",
    "nodes/shared-1": "Batch CPU: 14",
    "nodes/shared-2": "its usage report is 2h",
    "queues": "4 guaranteed · 6 maximum",
    "podgroups": "lab/llm",
    "podgroups/lab/llm": "of at least 2",
    "queues/root.search": "The share is",
    "pending": "telco/upf-2",
    "pods/telco/upf-2": "zone 0 free: cpu 2",
    "pods/lab/train-1": "It was preempted on team-1 by search/index-0",
    "pods/shop/web-2": "The policy pack moved it off web-2",
    "timeline": "search/index-0 preempted 1 pod on team-1",
    "events": "Preempted by uid-index-0",
}


@pytest.fixture(scope="module")
def daemon(browser, tmp_path_factory):
    with showcase(tmp_path_factory.mktemp("daemon")) as running:
        yield running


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
    expect(page.locator("main h1")).to_contain_text("web-1")  # a new view takes the focus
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


def test_the_overview_sums_the_gpus(page, tmp_path):
    page.set_viewport_size({"width": 360, "height": 800})
    with serving(tmp_path, "") as daemon:
        nodes = [node(name, resources={"nvidia.com/gpu": "8"}) for name in ("n1", "n2")]
        daemon.post("/v1/objects", [*nodes, pod("train", on="n1", resources={"nvidia.com/gpu": "4"})])
        page.goto(daemon.url)
        text_of(page).to_contain_text(re.compile(r"nvidia.com/gpu\s*4 of 16\s*25%"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_5000_nodes_fit_on_one_screen(page, tmp_path):
    with serving(tmp_path, "") as daemon:
        daemon.post("/v1/objects", [*(node(f"n{i:04}") for i in range(5000)), pod("busy", 8, on="n4321")])
        page.goto(f"{daemon.url}/#/nodes?order=highest")
        text_of(page).to_contain_text("5,000 nodes")
        assert page.locator("canvas").bounding_box()["height"] < 600
        assert page.locator("main *").count() < 2000
        page.locator("canvas").click(position={"x": 2, "y": 2})
        expect(page).to_have_url(f"{daemon.url}/#/nodes/n4321")


def test_a_preemption_s_cause_is_on_the_victim_the_preemptor_the_timeline_and_the_events(page, daemon):
    cause = (
        "root.research used 8 cpu, above its guarantee of 4, while queue root.search used 0 cpu, below its guarantee"
    )
    for view in ("pods/lab/train-1", "pods/search/index-0", "timeline", "events"):
        page.goto("about:blank")
        page.goto(f"{daemon.url}/#/{view}")
        text_of(page).to_contain_text(cause)


@pytest.mark.parametrize("width", [320, 880, 961])
def test_nothing_overflows_or_is_squeezed(page, daemon, width):
    page.set_viewport_size({"width": width, "height": 800})
    for view in ("nodes", "nodes/shared-1", "pending"):
        page.goto(f"{daemon.url}/#/{view}")
        text_of(page).to_contain_text(VIEWS[view])
        too_wide = (
            "all => all.filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.outerHTML.slice(0, 60))"
        )
        assert page.locator("html, nav, .card, th").evaluate_all(too_wide) == [], view
    assert page.locator('td[data-name="Queue"] span').first.bounding_box()["height"] < 25


def test_a_queue_links_to_its_waiting_pods_and_says_how_far_it_is_from_its_guarantee(page, tmp_path):
    write_files(tmp_path)
    over = [pod(f"over-{i}", 3, meta={"labels": {"queue": "root.research"}}) for i in range(2)]
    waiting = [
        pod(name, 5, meta={"labels": {"queue": f"root.{name}"}}, preemptionPolicy="Never")
        for name in ("search", "default")
    ]
    with serving(tmp_path, '[queues]\nfile = "queues.yaml"') as daemon:
        daemon.post("/v1/objects", [node("n1", 8), *over])
        page.goto(f"{daemon.url}/#/queues")
        text_of(page).to_contain_text("2 cores over its guarantee")
        daemon.post("/v1/objects", waiting)
        row = page.locator("li.queue", has_text="root.search")
        expect(row).to_contain_text("4 cores under its guarantee")
        row.get_by_role("link", name="1 pod waiting").click()
        expect(page.locator("tbody a")).to_have_text(["default/search"])
        page.get_by_label("Queue").fill("root")
        expect(page.locator("tbody a")).to_have_count(2)


def test_batch_taken_is_a_share_of_what_is_offered(page, daemon):
    figures = daemon.get("/v1/nodes/shared-1")["summary"]["cpuMilli"]
    share = round(100 * figures["batchRequested"] / figures["batchOffered"])
    page.goto(f"{daemon.url}/#/nodes/shared-1")
    expect(page.locator(".gauges").first).to_contain_text(f"Batch taken8{share}%")


def test_pending_work_stays_findable(page, tmp_path):
    group = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup"}
    huge = group | {"metadata": {"name": "huge"}, "spec": {"minMember": 1, "minResources": {"cpu": "999"}}}
    trio = group | {"metadata": {"name": "trio"}, "spec": {"minMember": 3}}
    members = [pod(f"m{i}", 6, meta={"annotations": {"scheduling.k8s.io/group-name": "trio"}}) for i in range(3)]
    small = [node(f"small-{i}", 1) for i in range(7)]
    with serving(tmp_path, "") as daemon:
        daemon.post("/v1/objects", [node("n1", 8), node("n2", 8), *small, huge, trio, *members, pod("wide", 12)])
        page.goto(f"{daemon.url}/#/pending")
        text_of(page).to_contain_text(re.compile("default/huge.*needs 999 cpu, and all nodes together have 23"))

        page.goto(f"{daemon.url}/#/pods/default/m2")
        text_of(page).to_contain_text("Alone, it would fit on 2 of 9 nodes")
        text_of(page).to_contain_text("also counts the room that the other members take")
        text_of(page).not_to_contain_text("small-6")
        page.get_by_role("button", name="and 2 more").click()
        text_of(page).to_contain_text("small-6")

        page.goto(daemon.url)
        page.locator(".reasons li", has_not_text="gang").get_by_role("link").click()
        expect(page.locator("tbody a")).to_have_text(["default/wide"])
        daemon.post("/v1/objects", [node("cordoned", 16, unschedulable=True)])
        text_of(page).to_contain_text("0/10 nodes")
        expect(page.locator("tbody a")).to_have_text(["default/wide"])


def test_a_filter_that_matches_nothing_says_so(page, daemon):
    page.goto(f"{daemon.url}/#/timeline?kind=move&namespace=research")
    text_of(page).to_contain_text("Nothing matches")


def test_search_finds_pods_by_name_and_namespace_and_suggestions_are_links(page, daemon):
    def find(text):
        page.get_by_role("searchbox", name="Go to a node or a pod").fill(text)
        page.keyboard.press("Enter")

    page.goto(daemon.url)
    for text, view in (("upf-2", "pods/telco/upf-2"), ("web-1", "search?text=web-1"), ("spare-1", "nodes/spare-1")):
        find(text)
        expect(page).to_have_url(f"{daemon.url}/#/{view}")
    find("telco/")
    expect(page.locator(".found a")).to_have_text([f"telco/upf-{i}" for i in range(3)])
    find("telco/upf")
    page.get_by_role("link", name="telco/upf-1").click()
    expect(page).to_have_url(f"{daemon.url}/#/pods/telco/upf-1")


def test_events_keep_the_focus_and_the_scroll_position(page, tmp_path):
    with serving(tmp_path, "") as daemon:
        daemon.post("/v1/objects", [node("n1", 200), *(pod(f"p{i}", "10m", "1Mi") for i in range(80))])
        page.goto(f"{daemon.url}/#/events")
        expect(page.locator("tbody tr")).to_have_count(80)
        link = page.get_by_role("link", name="default/p30", exact=True)
        link.focus()
        daemon.post("/v1/objects", [pod("late", "10m", "1Mi")])
        text_of(page).to_contain_text("default/late")
        expect(link).to_be_focused()
        for _ in range(15):
            page.keyboard.press("Shift+Tab")
            assert page.locator(":focus").bounding_box()["y"] >= page.locator("#top").bounding_box()["height"]

        link.scroll_into_view_if_needed()
        position = page.evaluate("scrollY")
        link.click()
        text_of(page).to_contain_text("It is Running on n1")
        page.go_back()
        expect(page.locator("tbody tr")).to_have_count(81)
        assert page.evaluate("scrollY") == position > 0

        page.get_by_role("button", name="Pause").click()
        expect(page.locator("#pulse")).to_have_text("Paused")
        page.get_by_role("button", name="Resume").click()
        expect(page.locator("#pulse")).to_have_text("Live")


def test_without_the_daemon_the_warning_stays_and_old_rows_leave_a_new_filter(page, tmp_path):
    banner = page.locator("#banner")
    with serving(tmp_path, "") as daemon:
        daemon.post("/v1/objects", [pod("late")])
        page.clock.install()
        page.goto(f"{daemon.url}/#/pending")
        text_of(page).to_contain_text("default/late")
        daemon.freeze()
        page.get_by_label("Namespace").fill("other")
        text_of(page).not_to_contain_text("default/late")
        page.clock.fast_forward(5000)
        expect(banner).to_contain_text("has not answered")
        page.get_by_role("link", name="Queues").click()
        expect(page.locator("h1")).to_have_text("Queues")
        assert banner.is_visible() and "Loading" not in page.locator("main").inner_text()
        daemon.thaw()
        expect(banner).to_be_hidden()
    page.clock.fast_forward(3000)
    expect(banner).to_contain_text("does not answer")
    page.get_by_role("link", name="Nodes").click()
    expect(page.locator("h1")).to_have_text("Nodes")
    assert banner.is_visible() and "Loading" not in page.locator("main").inner_text()


def test_an_emptied_node_is_a_last_resort_and_backticks_are_code(page, daemon):
    page.goto(f"{daemon.url}/#/pods/shop/web-0")
    text_of(page).to_contain_text("Last resort: just emptied")
    text_of(page).not_to_contain_text("-9,99")
    page.route("**/v1/queues*", lambda route: route.fulfill(status=400, json={"error": "set `a <b>` first"}))
    page.goto(f"{daemon.url}/#/queues")
    expect(page.locator("main code")).to_have_text("a <b>")
    page.unroute_all(behavior="ignoreErrors")
