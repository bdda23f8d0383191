"""The Kubernetes adapter against a real API server."""

import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest

from berthd.cluster.credentials import Credentials
from berthd.cluster.kubeconfig import service_account
from berthd.cluster.kubernetes import KubernetesCluster, connect
from berthd.cluster.listing import list_once
from berthd.cluster.port import NO_REPLY, NOT_SENT, Verb, request
from berthd.model.formats.errors import BadInput
from berthd.model.kinds import Kind, Resource
from berthd.model.policy.cluster import ClusterSection
from tests.support.objects import node, pod
from tests.support.process import free_port
from tests.support.waiting import eventually

NODES = Kind("Node", "", ("v1",), "nodes", False, bytes)
PODS = Kind("Pod", "", ("v1",), "pods", True, bytes)
WIDGETS = Kind("Widget", "example.com", ("v2", "v1"), "widgets", False, bytes, custom=True)
LEASES = Resource("Lease", "coordination.k8s.io", ("v1",), "leases", True)
CREATE_NODE = request(Verb.CREATE, NODES, "", node("n1"))
BOTH_TRANSPORTS = pytest.mark.parametrize("gate", [None, lambda: True], ids=["through aiohttp", "a gated write"])


def widget_crd(version):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": WIDGETS.id},
        "spec": {
            "group": WIDGETS.group,
            "scope": "Cluster",
            "names": {"plural": "widgets", "kind": "Widget"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


class Mirror:
    """What a cache would know."""

    def __init__(self):
        self.names, self.pages, self._listing = {}, [], {}
        self.open = anyio.Event()
        self.open.set()

    async def deliver(self, page):
        await self.open.wait()
        self.pages.append(page)
        if page.starts_listing:
            self._listing[page.kind] = set()
        names = self._listing[page.kind]
        for delta in page.deltas:
            (names.discard if delta.deleted else names.add)(json.loads(delta.raw)["metadata"]["name"])
        if page.ends_listing:
            self.names[page.kind] = names

    async def shows(self, kind, *names):
        await until(lambda: self.names.get(kind.id) == set(names))

    def listings(self):
        return sum(page.ends_listing for page in self.pages)


async def until(condition):
    await anyio.to_thread.run_sync(eventually, condition)


def connected(kubeconfig):
    return connect(ClusterSection(kubeconfig=str(kubeconfig)))


@asynccontextmanager
async def following(kubeconfig, *kinds):
    async with connected(kubeconfig) as adapter, anyio.create_task_group() as tasks:
        mirror = Mirror()
        tasks.start_soon(adapter.watch, kinds, mirror.deliver)
        yield adapter, mirror
        tasks.cancel_scope.cancel()


async def test_a_paged_listing_is_followed_by_changes(cluster):
    names = [f"n{index}" for index in range(501)]
    cluster.create_all(map(node, names))
    async with following(cluster.admin_kubeconfig, NODES) as (_, mirror):
        await mirror.shows(NODES, *names)
        shape = [(len(page.deltas), page.starts_listing, page.ends_listing) for page in mirror.pages]
        assert shape == [(500, True, False), (1, False, True)]
        cluster.delete("nodes", "n0")
        cluster.create(node("new"))
        await mirror.shows(NODES, "new", *names[1:])
        assert mirror.listings() == 1


async def test_a_slow_reader_of_very_large_objects_misses_none(cluster):
    async with following(cluster.admin_kubeconfig, PODS) as (_, mirror):
        await mirror.shows(PODS)
        mirror.open = anyio.Event()
        for name in "abcd":  # JSON writes each of these characters as six.
            cluster.create(pod(name, meta={"annotations": {"big": "<" * 250_000}}))
            await anyio.sleep(0.05)
        mirror.open.set()
        await mirror.shows(PODS, *"abcd")


@pytest.mark.parametrize(("fault", "listings"), [("cut_watches", 1), ("expire_watches", 2), ("garble_watches", 2)])
async def test_changes_made_while_a_watch_is_broken_arrive(cluster, proxy, fault, listings):
    cluster.create(node("old"))
    async with following(proxy.kubeconfig(cluster.token), NODES) as (adapter, mirror):
        await mirror.shows(NODES, "old")
        cluster.create(node("kept"))
        await mirror.shows(NODES, "old", "kept")
        outage = proxy.refuse("nodes", 503)
        getattr(proxy, fault)()
        cluster.delete("nodes", "old")
        cluster.create(node("new"))
        await until(lambda: "503" in adapter.health()["nodes"].problem)
        outage.end()
        await mirror.shows(NODES, "kept", "new")
        await until(lambda: not adapter.health()["nodes"].problem)
        assert mirror.listings() == listings


async def test_a_listing_whose_token_expired_starts_again(cluster, proxy):
    names = [f"n{index}" for index in range(501)]
    cluster.create_all(map(node, names))
    proxy.refuse("continue=", 410, times=1)
    async with following(proxy.kubeconfig(cluster.token), NODES) as (_, mirror):
        await mirror.shows(NODES, *names)
        assert [page.starts_listing for page in mirror.pages] == [True, True, False]


async def test_catching_up_does_not_trust_a_silent_watch(cluster, proxy):
    proxy.delay("watch=1", 600)
    async with following(proxy.kubeconfig(cluster.token), NODES, WIDGETS) as (adapter, mirror):
        await mirror.shows(NODES)
        cluster.create(node("n1"))
        await adapter.catch_up()
        assert mirror.names == {"nodes": {"n1"}, WIDGETS.id: set()}


async def test_a_crd_may_come_late_at_an_older_version_and_go_again(cluster):
    async with following(cluster.admin_kubeconfig, WIDGETS) as (adapter, mirror):
        await mirror.shows(WIDGETS)
        assert adapter.health()[WIDGETS.id].served_version == adapter.health()[WIDGETS.id].problem == ""

        cluster.install_crds(widget_crd("v1"))
        await until(lambda: adapter.health()[WIDGETS.id].served_version == "example.com/v1")
        widget = {"apiVersion": WIDGETS.api_version, "kind": "Widget", "metadata": {"name": "w"}}
        assert (await adapter.send(request(Verb.CREATE, WIDGETS, "", widget))).status == 201
        await mirror.shows(WIDGETS, "w")

        cluster.remove_crd(WIDGETS.id)
        await mirror.shows(WIDGETS)
        await until(lambda: adapter.health()[WIDGETS.id].served_version == "")


async def test_a_forbidden_custom_kind_is_absent_and_a_forbidden_built_in_one_never_syncs(cluster):
    kubeconfig = cluster.kubeconfig(cluster.account("nobody"))
    async with following(kubeconfig, NODES, WIDGETS) as (adapter, mirror):
        await mirror.shows(WIDGETS)
        await until(lambda: all("allow list and watch" in health.problem for health in adapter.health().values()))
        assert "nodes" not in mirror.names
        with pytest.raises(BadInput, match=r"cannot list nodes: 403: .*nobody"):
            await list_once(adapter, [WIDGETS, NODES], mirror.deliver)


@pytest.mark.parametrize("status", [403, 404])
async def test_a_server_that_refuses_everything_does_not_make_a_kind_absent(cluster, proxy, status):
    cluster.install_crds(widget_crd("v2"))
    async with following(proxy.kubeconfig(cluster.token), WIDGETS) as (adapter, mirror):
        await until(lambda: proxy.seen("watch=1") and proxy.seen("watch=1")[0].status)
        outage = proxy.refuse("", status)
        proxy.cut_watches()
        await until(lambda: len(proxy.seen("/version")) >= 2)
        assert (mirror.listings(), adapter.health()[WIDGETS.id].served_version) == (1, "example.com/v2")
        outage.end()


async def test_listing_once(cluster):
    cluster.create(node("n1"), pod("a"))
    async with connected(cluster.admin_kubeconfig) as adapter:
        mirror = Mirror()
        await list_once(adapter, [NODES, PODS, WIDGETS], mirror.deliver)
    assert mirror.names == {"nodes": {"n1"}, "pods": {"a"}, WIDGETS.id: set()}


@pytest.mark.parametrize(
    ("refusal", "status", "attempts"),
    [
        pytest.param({"status": 429, "times": 2}, 201, 3, id="brief overload"),
        pytest.param({"status": 429}, 429, 3, id="lasting overload"),
        pytest.param({"status": 429, "retry_after": 10}, 429, 1, id="a long wait is the caller's"),
        pytest.param({"status": 429, "body": '{"reason":"DisruptionBudget"}'}, 429, 1, id="a budget is no overload"),
        pytest.param({"status": 500}, 500, 1, id="an error may have taken effect"),
    ],
)
async def test_what_is_retried(cluster, proxy, refusal, status, attempts):
    proxy.refuse("POST", **refusal)
    async with connected(proxy.kubeconfig(cluster.token)) as adapter:
        reply = await adapter.send(CREATE_NODE, lambda: True)
    assert (reply.status, len(proxy.calls)) == (status, attempts)
    assert reply.retry_after_seconds == refusal.get("retry_after", 0)


@BOTH_TRANSPORTS
async def test_a_lost_reply_differs_from_a_call_that_never_left(cluster, proxy, gate):
    proxy.lose_reply("POST")
    async with connected(proxy.kubeconfig(cluster.token)) as adapter:
        assert (await adapter.send(CREATE_NODE, gate)).status == NO_REPLY
    assert cluster.get("nodes", "n1") and len(proxy.calls) == 1
    async with connected(cluster.kubeconfig(cluster.token, server=f"https://127.0.0.1:{free_port()}")) as adapter:
        reply = await adapter.send(CREATE_NODE, gate)
    assert (reply.status, reply.message[:12]) == (NOT_SENT, "cannot reach")


async def test_calls_that_waited_for_a_connection_ask_again_and_the_lease_does_not_wait(cluster, proxy, monkeypatch):
    monkeypatch.setattr("berthd.cluster.kubernetes._MAX_CALLS", 64)
    jam, allowed, statuses = proxy.delay("nodes", 600), True, []

    async def call():
        statuses.append((await adapter.send(request(Verb.DELETE, NODES, "none"), lambda: allowed)).status)

    async with connected(proxy.kubeconfig(cluster.token)) as adapter, anyio.create_task_group() as tasks:
        for _ in range(100):
            tasks.start_soon(call)
        await until(lambda: len(proxy.calls) == 64)
        async with adapter.separate_client() as send:
            assert (await send(request(Verb.GET, LEASES, "default/none"))).status == 404
        allowed = False
        jam.end()
    assert sorted(statuses) == [NOT_SENT] * 36 + [404] * 64
    assert len(proxy.seen("nodes")) == 64


@pytest.mark.parametrize("name", ["..", "a?dryRun=All", "a b\r\nX: y", "%2e%2e", "é"])
async def test_an_odd_name_reaches_no_other_object(cluster, name):
    cluster.create(node("a"))
    async with connected(cluster.admin_kubeconfig) as adapter:
        assert (await adapter.send(request(Verb.GET, NODES, name))).status in (NOT_SENT, 400, 404)


async def test_a_rotated_token_file_is_read_when_the_old_token_is_refused(cluster, tmp_path):
    (tmp_path / "token").write_text("expired\n")
    (tmp_path / "ca.crt").write_bytes(cluster.authority.read_bytes())
    environment = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(cluster.port)}
    credentials = Credentials("in a pod", lambda: service_account(environment, tmp_path))
    await credentials.load()
    adapter = KubernetesCluster(credentials)
    (tmp_path / "token").write_text(cluster.token + "\n")
    assert (await adapter.send(CREATE_NODE)).status == 201
    await adapter.close()


async def test_an_exec_plugin_is_run_again_when_its_token_is_refused(cluster, tmp_path):
    script = (
        "import json, os, sys; runs = open(sys.argv[1], 'a'); first = not runs.tell(); runs.write('x');"
        "status = {'token': 'expired' if first else os.environ['TOKEN']};"
        "print(json.dumps({**json.loads(os.environ['KUBERNETES_EXEC_INFO']), 'status': status}))"
    )
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": sys.executable,
        "args": ["-c", script, str(tmp_path / "runs")],
        "env": [{"name": "TOKEN", "value": cluster.token}],
        "provideClusterInfo": True,
    }
    async with connected(cluster.kubeconfig(user={"exec": plugin})) as adapter:
        assert (await adapter.send(CREATE_NODE)).status == 201
        assert (await adapter.send(CREATE_NODE)).status == 409
    assert (tmp_path / "runs").read_text() == "xx"


async def test_a_client_certificate_embedded_by_kubectl_signs_in(cluster, tmp_path):
    certificate, key = cluster.client_certificate("someone")
    kubeconfig = cluster.kubeconfig(user={"client-certificate": str(certificate), "client-key": str(key)})
    (tmp_path / "flat").write_text(cluster.kubectl("config", "view", "--flatten", f"--kubeconfig={kubeconfig}"))
    assert "client-key-data" in (tmp_path / "flat").read_text()
    async with connected(tmp_path / "flat") as adapter:
        assert 'User "someone" cannot create' in (await adapter.send(CREATE_NODE)).message


@pytest.mark.parametrize(("server_name", "status"), [("kubernetes.default", 201), ("elsewhere.example", NOT_SENT)])
@BOTH_TRANSPORTS
async def test_the_servers_name_is_verified(cluster, server_name, status, gate):
    path = Path(cluster.kubeconfig(cluster.token))
    path.write_text(path.read_text().replace("    server:", f"    tls-server-name: {server_name}\n    server:"))
    async with connected(path) as adapter:
        assert (await adapter.send(CREATE_NODE, gate)).status == status
