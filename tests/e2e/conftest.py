"""Fixtures for tests on the real control plane; tests/support/control_plane.py shows their use."""

import os
from functools import partial

import pytest

from tests.support.control_plane import ControlPlane, why_unavailable
from tests.support.daemon import Berthd
from tests.support.kubelet import Kubelet
from tests.support.proxy import Proxy


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("BERTHD_REQUIRE_CONTROL_PLANE") == "1" else pytest.skip)(reason)
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as started:
        yield started


@pytest.fixture
def cluster(control_plane):
    yield control_plane
    control_plane.wipe()


@pytest.fixture
def berthd(cluster):
    """Call it to start a daemon and wait until it is ready; it takes the arguments of `Berthd`."""
    return partial(Berthd, cluster)


@pytest.fixture
def kubelet(cluster):
    with Kubelet(cluster) as started:
        yield started


@pytest.fixture
def proxy(cluster):
    with Proxy(cluster) as started:
        yield started


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (cluster := getattr(item, "funcargs", {}).get("cluster")):
        for process in cluster.processes:
            lines = process.log.splitlines()[-(80 if isinstance(process, Berthd) else 15) :]
            report.sections.append((f"end of {process.log_path}", "\n".join(lines)))
    return report
