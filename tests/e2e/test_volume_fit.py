"""On seeded random clusters with volumes, berthd and the real kube-scheduler find the same nodes feasible.

kube-scheduler is given an extender that records the nodes offered to it and refuses them all, so nothing is placed.
BERTHD_VOLUME_SEEDS=N runs more clusters.
"""

import json
import os
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import pytest

from berthd.decide.fit import fit_for
from berthd.decide.volumes.refusals import AttachedElsewhere
from berthd.model.storage import STORAGE_KINDS
from tests.support import storage as s
from tests.support.objects import node
from tests.support.planning import fitting_nodes, session_of
from tests.support.waiting import eventually

ZONES = ("a", "b", "c")
OLD_ZONE, REGION = "failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/region"
EBS, TRACKED = "ebs.csi.aws.com", "pools.example.com"
CLASSES = [
    s.storage_class("local"),
    s.storage_class("anywhere", s.DRIVER),
    s.storage_class("zonal", s.DRIVER, zones=("a", "c")),
    s.storage_class("pooled", TRACKED, zones=("a", "b")),
    s.storage_class("old", "kubernetes.io/aws-ebs"),
    s.storage_class("now", s.DRIVER, "Immediate"),
]
MODES = [("ReadWriteOnce",)] * 5 + [("ReadWriteMany",), ("ReadWriteOnce", "ReadOnlyMany"), ("ReadWriteOncePod",)]


class RandomCluster:
    def __init__(self, cluster, seed):
        self.cluster, self.random, self.serials = cluster, random.Random(seed), count()
        self.nodes = [f"n{number}" for number in range(10)]
        self.claims = []
        cluster.create(CLASSES, s.csi_driver(TRACKED), s.csi_driver(s.DRIVER, publishes_capacity=False))
        for name in self.nodes:
            self.add_node(name)
        for _ in range(8):
            labels = self.pick({s.ZONE: self.pick(*ZONES)}, {s.HOSTNAME: self.pick(*self.nodes)}, None)
            extra = self.pick({}, {}, {"maximumVolumeSize": self.size()})
            cluster.create(
                s.capacity(self.name("pool"), "pooled", self.pick(self.size(), "20Gi", None), labels, **extra)
            )
        cluster.create([self.volume(self.pick("local", "local", "local", "zonal", "pooled")) for _ in range(40)])
        for _ in range(14):
            self.add_pod(self.name("running"), on=self.pick(*self.nodes))
        self.pending = [self.add_pod(self.name("pending")) for _ in range(80)]

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, stem):
        return f"{stem}-{next(self.serials)}"

    def size(self):
        """Never the same twice: between equal volumes kube-scheduler chooses at random."""
        return str((self.random.randint(1, 12) << 30) + next(self.serials))

    def add_node(self, name):
        zone = self.pick(*ZONES)
        labels = self.pick(*[{s.ZONE: zone, REGION: "r"}] * 4, {OLD_ZONE: zone}, {s.ZONE: zone, OLD_ZONE: "a"}, {})
        self.cluster.create(node(name, labels=labels))
        if self.chance(0.8):
            limits = {driver: self.random.randint(0, 4) for driver in (s.DRIVER, TRACKED, EBS) if self.chance(0.7)}
            self.cluster.create(s.csi_node(name, limits))

    def volume(self, of_class, **spec):
        name, host, zone = self.name("pv"), self.pick(*self.nodes), self.pick(*ZONES)
        by_name = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [host]}]}
        terms = [s.affinity(s.ZONE, zone)["required"]["nodeSelectorTerms"][0] for zone in self.random.sample(ZONES, 2)]
        spec |= self.pick(
            *[{"on": host}] * (8 if of_class == "local" else 1),
            {"nodeAffinity": s.affinity(s.ZONE, zone)},
            {"nodeAffinity": s.affinity(s.ZONE, zone, operator="NotIn")},
            {"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}},
            {"nodeAffinity": {"required": {"nodeSelectorTerms": [self.pick(by_name, terms[0] | by_name)]}}},
            {"source": {"awsElasticBlockStore": {"volumeID": f"vol-{name}"}}},
            {},
        )
        if self.chance(0.1):
            spec["volumeMode"] = "Block"
        if self.chance(0.1) and "on" not in spec and "source" not in spec:
            spec["volumeAttributesClassName"] = "fast"
        zoned = self.pick({}, {}, {}, {s.ZONE: zone}, {OLD_ZONE: zone}, {s.ZONE: "a__b"}, {REGION: self.pick("r", "q")})
        labels = {"tier": self.pick("ssd", "hdd"), **zoned}
        made = s.volume(name, of_class, self.size(), modes=self.pick(*MODES), labels=labels, **spec)
        if self.chance(0.08):
            made["status"] = {"phase": self.pick("Released", "Failed", "Pending")}
        return made

    def add_claim(self, name, meta, is_bound):
        of_class = self.pick(*["local", "zonal", "pooled"] * 5, "anywhere", "anywhere", "old", "now", "missing", "")
        spec = self.pick(
            *[{}] * 10,
            {"selector": {"matchLabels": {"tier": "ssd"}}},
            {"selector": {}},
            {"volumeMode": "Block"},
            {"volumeAttributesClassName": "fast"},
        )
        made = s.claim(name, of_class, self.pick("1Gi", self.size()), modes=self.pick(*MODES), meta=meta, **spec)
        if is_bound:
            made, volume = s.bound(made, self.volume(of_class))
            if self.chance(0.97):
                self.cluster.create(volume)
            if "csi" in volume["spec"] and self.chance(0.5):
                self.cluster.create(s.attachment(volume["metadata"]["name"], self.pick(*self.nodes)))
        elif self.chance(0.1):
            made["metadata"]["annotations"] = {s.SELECTED_NODE: self.pick(*self.nodes)}
        elif self.chance(0.1):
            reference = {"namespace": "default", "name": name, **self.pick({}, {}, {"uid": "an-earlier-claim"})}
            self.cluster.create(self.volume(of_class, claimRef=reference))
        if self.chance(0.97):
            self.cluster.create(made)
        if self.chance(0.02):
            self.cluster.delete("persistentvolumeclaims", name)  # its finalizer keeps it, terminating

    def inline_disk(self):
        name, read_only = self.pick("x", "y"), {"readOnly": self.chance(0.5)}
        return self.pick(
            {"awsElasticBlockStore": {"volumeID": f"vol-{name}", **read_only}},
            {"gcePersistentDisk": {"pdName": name, **read_only}},
            {"iscsi": {"targetPortal": "127.0.0.1", "iqn": f"iqn.2001-04.com.example:{name}", "lun": 0, **read_only}},
            {"rbd": {"monitors": self.random.sample(["m1", "m2", "m3"], 1), "image": name, **read_only}},
        )

    def add_pod(self, name, on=None):
        sources = []
        for _ in range(self.pick(1, 1, 1, 2, 2, 3)):
            if self.chance(0.3 if on else 0.1):
                sources.append(self.inline_disk())
            elif not on and self.chance(0.1):
                sources.append(s.ephemeral())
            elif self.claims and self.chance(0.2) and (shared := self.pick(*self.claims[:20])) not in sources:
                sources.append(shared)
            else:
                self.claims.append(self.name("claim"))
                self.add_claim(self.claims[-1], None, is_bound=self.chance(0.9 if on else 0.35))
                sources.append(self.claims[-1])
        made = self.cluster.create(s.pod_with(name, *sources, cpu="10m", on=on, schedulerName="default-scheduler"))
        for volume in made["spec"]["volumes"]:
            if "ephemeral" in volume:
                uid = made["metadata"]["uid"] if self.chance(0.9) else "an-earlier-pod"
                owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid, "controller": True}
                self.add_claim(f"{name}-{volume['name']}", {"ownerReferences": [owner]}, self.chance(0.3))
        return name


@contextmanager
def recording_extender(offered):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            offered[call["Pod"]["metadata"]["name"]] = sorted(call["NodeNames"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"NodeNames": []}')

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield {"urlPrefix": f"http://127.0.0.1:{server.server_port}", "filterVerb": "filter", "nodeCacheCapable": True}
        server.shutdown()


@pytest.mark.parametrize("seed", range(int(os.environ.get("BERTHD_VOLUME_SEEDS", "2"))))
def test_the_same_nodes_are_feasible(cluster, seed):
    pending, offered = RandomCluster(cluster, seed).pending, {}
    with recording_extender(offered) as extender:
        fast = {"qps": 1000, "burst": 1000}
        cluster.start_scheduler({"percentageOfNodesToScore": 100, "extenders": [extender], "clientConnection": fast})
        eventually(lambda: all(each["status"].get("conditions") for each in cluster.list("pods")), "every verdict")
    kinds = [("v1", "Node"), ("v1", "Pod"), *((kind.api_version, kind.name) for kind in STORAGE_KINDS)]
    session = session_of({"apiVersion": v, "kind": k, **item} for v, k in kinds for item in cluster.list((v, k)))

    found = {name: fitting_nodes(session, f"default/{name}") for name in pending}

    def expected(name):
        """kube-scheduler also offers nodes to which a ReadWriteOnce disk that is in use cannot be attached."""
        fit, rows = fit_for(session, session.snapshot.pod(f"default/{name}")), session.table.rows
        offers = offered.get(name, [])
        return [each for each in offers if {type(why) for why in fit.refusals(rows[each])} != {AttachedElsewhere}]

    differing = {
        name: (nodes, expected(name), cluster.condition(name)["message"])
        for name, nodes in found.items()
        if nodes != expected(name)
    }
    assert differing == {}
    for name, nodes in found.items():
        fit = fit_for(session, session.snapshot.pod(f"default/{name}"))
        assert [each for row, each in enumerate(session.table.names) if not fit.check(row)] == nodes
    assert sum(0 < len(nodes) < 10 for nodes in found.values()) >= 20, "too few pods tell nodes apart"
