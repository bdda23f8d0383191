"""A small cluster with something for every view and command to show, and a real `berthd serve` to show it."""

import json
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from berthd.model.formats.times import format_time
from tests.support.daemon import BERTHD
from tests.support.objects import node, pod
from tests.support.process import Process, free_port
from tests.support.topology import aligned, node_topology
from tests.support.usage import batch_pod, node_metric
from tests.support.waiting import eventually

MARKUP = "<img src=x onerror=alert(1)>\x1b[31m\x9b\u202e[bold]"
POLICY = """
[batch]
enable = true
[[batch.pools]]
selector = { pool = "shared" }
[[batch.pools]]
enable = false
[queues]
file = "queues.yaml"
[[rescheduling.policies]]
min_replicas = 1
name = "pack"
strategy = "bin-packing"
node_selector = { pool = "web" }
"""
QUEUES = """
partitions:
- name: default
  placementrules: [{name: provided}]
  queues:
  - name: root
    queues:
    - name: default
    - {name: research, resources: {guaranteed: {vcore: "4"}}}
    - {name: search, resources: {guaranteed: {vcore: "4"}, max: {vcore: "6"}}, properties: {preemption.delay: 1ms}}
"""


def objects(now=None):
    now = now or time.time()

    def placed(made, pool, queue="default"):
        metadata = made["metadata"]
        labels = {"queue": f"root.{queue}", "app": metadata["name"].rpartition("-")[0]}
        metadata |= {"labels": labels, "creationTimestamp": format_time(now - 3600), "uid": f"uid-{metadata['name']}"}
        made["spec"]["nodeSelector"] = {"pool": pool}
        return made

    def pooled(name, cpu, **spec):
        return node(name, cpu, "64Gi", {"pool": name.rpartition("-")[0]}, **spec)

    web = {"matchLabels": {"app": "web"}}
    return [
        pooled("telco-1", 16),
        node_topology("telco-1", reservedCpus="0-1,8-9", podUids=[]),
        *(placed(aligned(f"telco/upf-{i}", 4), "telco") for i in range(3)),
        pooled("shared-1", 32),
        pooled("shared-2", 32),
        placed(pod("shop/api-0", 24, "32Gi", on="shared-1"), "shared"),
        node_metric("shared-1", {"shop/api-0": ("4200m", "8Gi")}, at=now),
        node_metric("shared-2", at=now - 7200),
        *(placed(batch_pod(f"data/etl-{i}", 8000), "shared") for i in range(2)),
        pooled("team-1", 8),
        *(placed(pod(f"lab/train-{i}", 4, on="team-1", priority=-i), "team", "research") for i in range(2)),
        placed(pod("search/index-0", 4), "team", "search"),
        pooled("web-1", 8),
        pooled("web-2", 8),
        *(placed(pod(f"shop/web-{i}", 2, on=f"web-{1 + i // 2}", owner="web"), "web") for i in range(3)),
        {
            "apiVersion": "apps/v1",
            "kind": "ReplicaSet",
            "metadata": {"name": "web", "namespace": "shop", "uid": "uid-web"},
            "spec": {"replicas": 3, "selector": web, "template": {"metadata": {"labels": web["matchLabels"]}}},
        },
        {
            "apiVersion": "scheduling.volcano.sh/v1beta1",
            "kind": "PodGroup",
            "metadata": {"name": "llm", "namespace": "lab"},
            "spec": {"minMember": 2, "queue": "research"},
            "status": {"phase": "Inqueue"},
        },
        pooled("spare-1", 8, unschedulable=True, taints=[{"key": "note", "value": MARKUP, "effect": "NoSchedule"}]),
        placed(pod("shop/odd-0", schedulingGates=[{"name": MARKUP}]), "web"),
    ]


def write_files(folder, now=None):
    """berthd.toml, queues.yaml and cluster.json."""
    (folder / "berthd.toml").write_text(POLICY)
    (folder / "queues.yaml").write_text(QUEUES)
    (folder / "cluster.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects(now)}))


class Served(Process):
    """`berthd serve` on the embedded cluster. `server` is further text for the policy's `[server]`."""

    def __init__(self, folder, policy=POLICY, *flags, server=""):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        (folder / "queues.yaml").write_text(QUEUES)
        (folder / "served.toml").write_text(f'{policy}\n[server]\nlisten = "127.0.0.1:{self.port}"\n{server}')
        super().__init__([BERTHD, "serve", "--config", folder / "served.toml", *flags], folder / "served.log")
        self.wait_ready()

    def wait_ready(self):
        eventually(lambda: self.check_running() or self.call("GET", "/readyz")[0] == 200, "/readyz")

    def call(self, method, path, body=None, headers=None):
        """The status, or 0 without a reply, and the body: parsed if it is JSON."""
        try:
            with closing(HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
                payload = body if isinstance(body, bytes | None) else json.dumps(body)
                connection.request(method, path, payload, {"Content-Type": "application/json", **(headers or {})})
                reply = connection.getresponse()
                content = reply.read()
        except OSError:
            return 0, None
        return reply.status, json.loads(content) if "json" in reply.getheader("Content-Type", "") else content

    def get(self, path):
        status, body = self.call("GET", path)
        assert status == 200, body
        return body

    def post(self, path, body=None):
        status, reply = self.call("POST", path, body)
        assert status in (200, 202), reply


@contextmanager
def serving(folder, *arguments, **options):
    daemon = Served(folder, *arguments, **options)
    try:
        yield daemon
    finally:
        daemon.kill()


@contextmanager
def showcase(folder):
    """The daemon, once lab/train-1 is preempted, shop/web-2 is moved, and three pods are left waiting."""
    with serving(folder) as daemon:
        daemon.post("/v1/objects", objects())
        eventually(lambda: daemon.get("/v1/pods/search/index-0")["state"] == "bound", "the preemption")
        daemon.post("/v1/reschedule/pack")
        eventually(lambda: [move["phase"] for move in daemon.get("/v1/moves")["moves"]] == ["Succeeded"], "the move")
        eventually(lambda: daemon.get("/v1/pending")["total"] == 3, "three pending pods")
        yield daemon
