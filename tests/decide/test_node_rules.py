"""Rules of newer Kubernetes releases and of Koordinator that decide which nodes a pod may use."""

import json

import pytest

from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node, pod
from tests.support.planning import fitting_nodes, plan_of, session_of
from tests.support.storage import DRIVER, bound, claim, csi_driver, csi_node, pod_with, storage_class, volume


@pytest.mark.parametrize(
    ("operator", "value", "nodes"),
    [("Gt", "900", ["950"]), ("Gt", "950", []), ("Lt", "950", ["-5", "900"]), ("Gt", "090", []), ("Gt", "", [])],
)
def test_a_toleration_compares_whole_numbers(operator, value, nodes):
    levels = ("-5", "900", "950", "0999", "1e9", "9223372036854775808", "gold")
    cluster = [node(level, taints=[{"key": "sla", "value": level, "effect": "NoSchedule"}]) for level in levels]
    tolerant = pod("p", tolerations=[{"key": "sla", "operator": operator, "value": value}])
    assert fitting_nodes(session_of([*cluster, tolerant]), "default/p") == nodes


@pytest.mark.parametrize(
    "storage",
    [
        pytest.param(bound(claim("data", "disks"), volume("v", "disks")), id="a bound claim"),
        pytest.param([claim("data", "disks"), storage_class("disks", DRIVER)], id="a volume that is yet to be made"),
    ],
)
@pytest.mark.parametrize(
    ("required", "installed", "nodes"),
    [
        (True, {"limited": {DRIVER: 8}, "other": {"x": 8}, "unlimited": {DRIVER: None}}, ["limited", "unlimited"]),
        (True, {}, []),
        (False, {"limited": {DRIVER: 8}, "other": {"x": 8}}, ["limited", "new", "other", "unlimited"]),
    ],
)
def test_a_csi_driver_can_require_to_be_installed(storage, required, installed, nodes):
    driver = csi_driver(publishes_capacity=False)
    driver["spec"]["preventPodSchedulingIfMissing"] = required
    cluster = [*map(node, ("limited", "new", "other", "unlimited")), *(csi_node(*pair) for pair in installed.items())]
    assert fitting_nodes(session_of([*cluster, driver, *storage, pod_with("p", "data")]), "default/p") == nodes


@pytest.mark.parametrize(
    ("reservation", "why"),
    [
        ({"resources": {"cpu": "2"}}, ""),
        ({"resources": {"cpu": "2001m"}}, "cpu"),
        ({"resources": {"cpu": "1"}, "reservedCPUs": "0-3", "applyPolicy": "Default"}, "cpu"),
        ({"resources": {"memory": "1Ti"}}, "memory"),
        ({"resources": {"example.com/gpu": "1"}}, "example.com/gpu"),
        ({"reservedCPUs": "0-3", "applyPolicy": "ReservedCPUsOnly"}, ""),
        ({"resources": {"cpu": "4", "memory": "much"}}, ""),
    ],
)
def test_koordinators_node_reservation_limits_ordinary_pods(reservation, why):
    gpu = {"example.com/gpu": "1"}
    reserving = node("n", 8, resources=gpu)
    reserving["metadata"]["annotations"] = {"node.koordinator.sh/reservation": json.dumps(reservation)}
    pending = plan_of([reserving, pod("p", 6, resources=gpu)])["pending"]
    assert [f"insufficient {why}" in entry["why"].lower() for entry in pending] == ([True] if why else [])


RESTART_ALL = {"name": "more", "restartPolicyRules": [{"action": "RestartAllContainers"}]}
NOEXEC = {"name": "more", "volumeMounts": [{"name": "v", "mountPath": "/v", "bindMountOptions": ["noexec"]}]}
FEATURES = {
    "mounts": "VolumeBindMountOptions",
    "restarts": "RestartAllContainersOnContainerExits",
    "users": "UserNamespacesHostNetworkSupport",
}


def declaring(name, *features):
    made = node(name)
    made["status"]["declaredFeatures"] = features
    return made


@pytest.mark.parametrize(
    ("spec", "nodes"),
    [
        ({"containers": [RESTART_ALL]}, ["all", "restarts"]),
        ({"initContainers": [RESTART_ALL]}, ["all", "restarts"]),
        ({"containers": [NOEXEC]}, ["all", "mounts"]),
        ({"hostNetwork": True, "hostUsers": False}, ["all", "users"]),
        ({"containers": [NOEXEC], "initContainers": [RESTART_ALL]}, ["all"]),
        ({"hostUsers": False}, ["all", "mounts", "old", "restarts", "users"]),
    ],
)
def test_a_pod_needs_a_node_that_declares_its_features(spec, nodes):
    cluster = [node("old"), declaring("all", *FEATURES.values()), *(declaring(*pair) for pair in FEATURES.items())]
    assert fitting_nodes(session_of([*cluster, pod("p", **spec)]), "default/p") == nodes


def reserving(cpus):
    made = node("n")
    made["metadata"]["annotations"] = {"node.koordinator.sh/reservation": json.dumps({"resources": {"cpu": cpus}})}
    return made


REQUIRED_DRIVER = csi_driver() | {"spec": {"preventPodSchedulingIfMissing": True}}


@pytest.mark.parametrize(
    ("before", "why", "change"),
    [
        ([node("n"), pod("p", containers=[RESTART_ALL])], "required features", declaring("n", FEATURES["restarts"])),
        (
            [node("n"), REQUIRED_DRIVER, *bound(claim("data"), volume("v")), pod_with("p", "data")],
            "CSI driver is not installed",
            csi_node("n", {DRIVER: None}),
        ),
        ([reserving(4), pod("p", 6)], "insufficient cpu", reserving(2)),
    ],
    ids=["an upgraded kubelet", "an installed driver", "a smaller reservation"],
)
async def test_the_daemon_binds_a_waiting_pod_once_its_node_will_do(before, why, change):
    async with embedded_daemon() as daemon:
        await daemon.put(*before)
        await until(lambda: why in json.dumps(daemon.objects("pods")["default/p"].get("status")))
        await daemon.put(change)
        assert await until(daemon.bound) == {"default/p": "n"}
