"""Who may call a berthd that serves a real cluster, under the default and the installed policy."""

import ssl
import subprocess

from tests.support.calls import call
from tests.support.daemon import run_berthd
from tests.support.objects import REPOSITORY, node, pod
from tests.support.process import free_port
from tests.support.usage import node_metric

OPT_IN = {"berthd.io/extender": "1"}


def test_by_default_loopback_serves_only_health(cluster, berthd):
    cluster.create(node("n1"), pod("web", schedulerName="another"))
    daemon = berthd("[batch]\nenable = true", is_open=False)
    bind = {"PodName": "web", "PodNamespace": "default", "Node": "n1"}
    calls = [("POST", "/kube/bind", bind), ("POST", "/v1/metrics", node_metric("n1")), ("GET", "/v1/nodes/n1")]
    assert [daemon.request(*request)[0] for request in calls] == [401] * 3
    assert daemon.request("GET", "/healthz")[0] == 200 and cluster.bound() == {}
    assert "add [[server.clients]]" in daemon.log and "Volcano sends no credential" in daemon.log


def test_the_installed_credentials_let_in_commands_and_the_shipped_kube_scheduler(cluster, berthd, tmp_path):
    access = subprocess.check_output([REPOSITORY / "scripts/make-credentials", tmp_path], text=True)
    port = str(free_port())
    policy = access.replace("/run/credentials/berthd.service", f"{tmp_path}/credentials").replace("8715", port)
    certificates = {name: (tmp_path / name).read_text() for name in ("loopback.crt", "kube-scheduler.crt")}
    daemon = berthd(policy, files=certificates, is_open=False)
    status = ("status", "--server", daemon.url)
    assert "401" in run_berthd(*status).stderr
    assert "leader" in run_berthd(*status, "--token-file", tmp_path / "credentials/admin.token").stdout.lower()
    tls = ssl.create_default_context(cafile=tmp_path / "loopback.crt")
    assert call(int(port), "POST", "/kube/bind", {}, tls=tls)[0] == 401

    config = (REPOSITORY / "config/kube-scheduler.yaml").read_text()
    cluster.start_scheduler(config.replace("/etc/berthd", str(tmp_path)).replace("8715", port))
    cluster.create(node("n1"), pod("asks", resources=OPT_IN, schedulerName="default-scheduler"))
    assert cluster.wait_bound("asks") == "n1"
