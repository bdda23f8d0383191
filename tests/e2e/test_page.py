"""The status page on a real API server, across a change of leader."""

from playwright.sync_api import expect

from tests.support.browser import text_of
from tests.support.objects import node, pod
from tests.support.waiting import eventually


def test_a_standby_that_takes_over_still_says_why_a_pod_was_preempted(cluster, berthd, kubelet, page):
    cluster.create_priority_class("urgent", 1000)
    cluster.create(node("n1", 4), pod("victim", 4, on="n1"), pod("huge", 64))
    leader = berthd()
    eventually(lambda: leader.status()["leader"], "the first to lead")
    standby = berthd()
    page.goto(standby.url)
    expect(page.locator(".title")).to_contain_text("Standby")
    text_of(page).to_contain_text("insufficient cpu")

    cluster.create(pod("urgent", 4, priorityClassName="urgent"))
    cluster.wait_bound("urgent")
    eventually(lambda: cluster.events("victim", "Preempted"), "the victim's Event")
    leader.stop()
    expect(page.locator(".title")).to_contain_text("Leader")
    page.goto(f"{standby.url}/#/pods/default/victim")
    expect(page.locator(".verdict")).to_contain_text("because its priority was 0, and the preemptor's 1,000")
