"""Fixtures for tests on the lab's node; see docs/lab.md. Only `scripts/lab test` collects them."""

import os
from pathlib import Path

import pytest

from tests.node.machine import LabCluster, LabNode

collect_ignore_glob = [] if "BERTHD_LAB" in os.environ else ["*"]

# Those that replace or remove the installed berthd go last.
_LAST = [Path(__file__).with_name(name) for name in ("test_units.py", "test_manifests.py")]


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: _LAST.index(item.path) if item.path in _LAST else -1)


@pytest.fixture(scope="session")
def lab_cluster():
    return LabCluster()


@pytest.fixture
def node():
    """The node, with berthd and its agent running as units."""
    return LabNode()


@pytest.fixture
def cluster(lab_cluster, node):
    """The API server. Afterwards the test's workloads are removed, and berthd has the guide's policy again."""
    yield lab_cluster
    lab_cluster.wipe()
    if node.unit("berthd", "ActiveState") == "active":
        node.set_policy()


@pytest.fixture
def figure(capsys):
    """Call it with a measured figure, which is printed at once."""

    def show(text):
        with capsys.disabled():
            print(f"\nemulated: {text}", flush=True)

    return show


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (node := getattr(item, "funcargs", {}).get("node")):
        journal = node.attempt("journalctl -q -n 40 -u berthd -u berthd-agent").stdout
        report.sections.append(("the end of berthd's and the agent's journal", journal))
    return report
