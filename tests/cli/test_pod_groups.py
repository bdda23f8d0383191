"""The commands that show gangs, on files."""

import json

import pytest

from tests.support.commands import berthd
from tests.support.gangs import REQUIRED, annotated, members
from tests.support.objects import node
from tests.support.queues import member, pod_group, queue, queues_yaml, tenant


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(objects, *words):
        (tmp_path / "in.json").write_text(json.dumps(objects))
        ran = berthd(*words, "-f", "in.json", "--now", "2026-01-15T12:00:00Z")
        assert ran.code == 0, ran.err
        return " ".join(ran.out.split())

    return run


def test_a_waiting_gang_shows_its_domains_and_its_reservation(run):
    nodes = [node(name, 4, labels={"rack": name[0]}) for name in ("a1", "b1", "b2")]
    blocker = tenant("x", cpu=3, on="b1", activeDeadlineSeconds=565)
    objects = [*nodes, blocker, pod_group("g", 2), *annotated(members("g", 2, 4), {REQUIRED: "rack"})]
    text = run(objects, "explain", "podgroup", "default/g")
    for words in ("State: reserved", "rack=b 1 3 of cpu", "2 pods on b1, b2", "Expected start: 2026-01-15T12:10:00Z"):
        assert words in text
    assert "default/g reserved 2 0 2" in run(objects, "get", "podgroups")


def test_a_drain_shows_the_members_that_it_leaves_idle(run):
    pods = [member(f"g{n}", "g", 8, on=host, owner="job") for n, host in enumerate("ab")]
    text = run([node("a"), node("b"), pod_group("g", 2), *pods], "plan", "--drain", "a")
    assert "default/g1 on b on b: idle, as gang default/g is broken" in text
    assert "default/g runs with 2 members is broken: 1 of the 2 members it needs run" in text


def test_a_drain_shows_the_preemption_that_follows_the_queues_delay(run, tmp_path):
    (tmp_path / "queues.yaml").write_text(queues_yaml(queue("a"), queue("b", 8)))
    (tmp_path / "berthd.toml").write_text('[queues]\nfile = "queues.yaml"')
    objects = [node("a"), node("b"), tenant("mine", "b", 8, on="a", owner="job"), tenant("borrower", "a", 8, on="b")]
    text = run(objects, "plan", "--drain", "a", "--config", "berthd.toml")
    assert "preempts on b: evicts default/borrower" in text and "only after their queue's delay of 30s" in text
