"""The webhook over HTTP. tests/e2e/test_webhook.py shows what a real API server makes of its answers."""

import base64
import json
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berthd.decide.webhook import NOT_BATCH
from berthd.model.formats.errors import BadInput
from berthd.model.policy.load import parse_policy
from tests.support import webhook
from tests.support.embedded import embedded_daemon
from tests.support.objects import node, pod
from tests.support.usage import BATCH_CPU, BATCH_MEMORY, batch_pod
from tests.support.webhook import resources_of
from tests.support.workloads import limit_range, quota, workload

POLICY = """
[batch]
enable = true

[[admission.profiles]]
selector = { tier = "batch" }
labels = { queue = "root.batch" }

[[admission.profiles]]
owner_kinds = ["Job"]
namespace_selector = { "kubernetes.io/metadata.name" = "default" }
"""
MARKS = {"koordinator.sh/qosClass": "BE", "koordinator.sh/priority-class": "koord-batch"}


def selected(name="p", cpu="500m", memory="1Gi", labels=None, **options):
    meta = {"labels": {"tier": "batch", **(labels or {})}}
    return pod(name, cpu, memory, meta=meta, **{"schedulerName": "default-scheduler", **options})


admitted = partial(webhook.admitted, policy=POLICY)


def test_a_selected_pod_becomes_a_batch_pod():
    init = {"name": "init", "resources": {"limits": {"cpu": "2"}, "claims": [{"name": "gpu"}]}}
    result, warnings = admitted(selected(resources={"example.com/gpu": "1"}, initContainers=[init]))
    assert (result["spec"]["schedulerName"], warnings) == ("berthd", ())
    assert result["metadata"]["labels"] == {"tier": "batch", "queue": "root.batch", **MARKS}
    assert resources_of(result) == {
        "requests": {BATCH_CPU: "500", BATCH_MEMORY: "1Gi", "example.com/gpu": "1"},
        "limits": {"example.com/gpu": "1"},
    }
    lone_limit = {"requests": {BATCH_CPU: "2000"}, "limits": {BATCH_CPU: "2000"}, "claims": [{"name": "gpu"}]}
    assert result["spec"]["initContainers"][0]["resources"] == lone_limit


def _owned(kind):
    return {"ownerReferences": [{"kind": kind, "name": "x", "controller": True}]}


@pytest.mark.parametrize(
    ("subject", "scheduler", "is_batch"),
    [
        pytest.param(pod("p", schedulerName="default-scheduler"), "berthd", False, id="not selected"),
        pytest.param(pod("p", meta=_owned("Job")), "berthd", True, id="by owner"),
        pytest.param(selected(schedulerName="volcano"), "volcano", False, id="names another scheduler"),
        pytest.param(selected(on="n1"), "default-scheduler", False, id="has its node"),
        pytest.param(pod("p", meta=_owned("DaemonSet"), schedulerName=""), "", False, id="DaemonSet"),
    ],
)
def test_which_pods_are_changed(subject, scheduler, is_batch):
    result, _ = admitted(subject)
    assert (result["spec"]["schedulerName"], BATCH_CPU in resources_of(result)["requests"]) == (scheduler, is_batch)


@pytest.mark.parametrize(
    ("subject", "surrounding", "why"),
    [
        (selected(), limit_range(min={"cpu": "100m"}), "sets a minimum for cpu"),
        (selected(), limit_range(maxLimitRequestRatio={"memory": "2"}), "sets a limit ratio for memory"),
        (selected(), limit_range(max={"memory": "512Mi"}), "more memory than the 512Mi"),
        (
            selected(initContainers=[{"restartPolicy": "Always", "resources": {"limits": {"cpu": "600m"}}}]),
            limit_range(type="Pod", max={"cpu": "1"}),
            "more cpu than the 1",
        ),
        (selected(), quota({"pods": "0"}, scopes=["BestEffort"]), "allows no BestEffort pods"),
        (selected(labels={"koordinator.sh/qosClass": "LS"}), quota({}), "has the label koordinator.sh/qosClass=LS"),
    ],
)
def test_a_pod_that_cannot_be_converted_stays_ordinary_and_says_why(subject, surrounding, why):
    result, warnings = admitted(subject, surrounding)
    assert (resources_of(result), result["metadata"]["labels"]) == (
        resources_of(subject),
        subject["metadata"]["labels"],
    )
    assert why in result["metadata"]["annotations"][NOT_BATCH]
    assert why in warnings[0]


def test_defaults_on_a_hand_written_batch_pod_are_undone():
    subject = batch_pod("p", 700, "2Gi")
    for side in resources_of(subject).values():
        side |= {"cpu": "1", "memory": "512Mi"}
    result, _ = admitted(subject, limit_range(default={"cpu": "1", "memory": "512Mi"}))
    figures = {BATCH_CPU: "700", BATCH_MEMORY: "2Gi", "cpu": "0", "memory": "0"}
    assert resources_of(result) == {"requests": figures, "limits": figures}


def test_variables_that_will_change_are_named():
    subject = selected()
    source = {"resourceFieldRef": {"resource": "limits.cpu"}}
    subject["spec"]["containers"][0]["env"] = [{"name": "GOMAXPROCS", "valueFrom": source}, {"name": "A", "value": "1"}]
    assert "GOMAXPROCS of container app" in admitted(subject)[1][0]


def test_nothing_is_converted_while_batch_is_off():
    policy = POLICY.replace("enable = true", "enable = false")
    assert admitted(selected(), policy=policy) == (selected(schedulerName="berthd"), ())
    assert "convert no pod while [batch] is off" in parse_policy(policy).warnings[0]


def container(**fields):
    return [{"name": "app", **fields}]


DEVICE_CLASS = {
    "apiVersion": "resource.k8s.io/v1",
    "kind": "DeviceClass",
    "metadata": {"name": "gpu"},
    "spec": {"extendedResourceName": "example.com/tpu"},
}


@pytest.mark.parametrize(
    ("spec", "why"),
    [
        ({"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}, "berthd sees no DeviceClass"),
        ({"placementOfTomorrow": {"name": "a"}}, "does not know spec.placementOfTomorrow"),
        ({"newSwitch": False}, "does not know spec.newSwitch"),
        ({"initContainers": container(accelerators=[{}])}, "spec.initContainers.accelerators"),
        ({"affinity": {"rackAffinity": {}}}, "spec.affinity.rackAffinity"),
        ({"affinity": {"nodeAffinity": {"requiredDuringExecution": {}}}}, "nodeAffinity.requiredDuringExecution"),
        ({"volumes": [{"name": "v", "newDisk": {}}]}, "spec.volumes.newDisk"),
        ({"tolerations": [{"key": "k", "operator": "SemverGt"}]}, "spec.tolerations.operator=SemverGt"),
        ({"topologySpreadConstraints": [{"topologyKey": "z", "maxDomains": 2}]}, "Constraints.maxDomains"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pod_that_berthd_might_never_place_is_left_to_kube_scheduler(spec, why):
    result, (warning,) = admitted(selected(**spec))
    assert result == selected(**spec) and warning.startswith("admitted unchanged") and why in warning


@pytest.mark.parametrize(
    "spec", [{"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}, {"resources": {"example.com/tpu": "1"}}]
)
def test_a_pod_that_asks_for_devices_is_taken(spec):
    assert admitted(pod("p", schedulerName="", **spec), DEVICE_CLASS)[0]["spec"]["schedulerName"] == "berthd"


def test_fields_that_have_no_bearing_on_placement_are_no_obstacle():
    app = container(image="a", env=[{"name": "A", "newSource": {}}], securityContext={"newOption": True})
    subject = pod("p", schedulerName="", containers=app, dnsPolicy="Default", emptyNewField=None)
    assert admitted(subject)[0]["spec"]["schedulerName"] == "berthd"


def on_nodes(key, operator, *values):
    terms = [{"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}]
    return {"nodeSelectorTerms": terms}


def requiring(*requirement):
    return {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": on_nodes(*requirement)}}}


def bound_volume(pool):
    volume = {"capacity": {"storage": "1Gi"}, "nodeAffinity": {"required": on_nodes("pool", "In", pool)}}
    return [
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": pool}, "spec": volume},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": pool}, "spec": {"volumeName": pool}},
    ]


def mounting(claim):
    return {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]}


@pytest.mark.parametrize(
    ("spec", "pool_taints", "is_taken"),
    [
        pytest.param({}, [], True, id="any node will do"),
        pytest.param({"nodeSelector": {"pool": "rest"}}, [], False, id="selects another pool"),
        pytest.param({"nodeSelector": {"disk": "ssd"}}, [], False, id="selects what only other pools have"),
        pytest.param({"nodeSelector": {"pool": "canary", "size": "xl"}}, [], True, id="waits for the pool to grow"),
        pytest.param(requiring("pool", "NotIn", "canary"), [], False, id="its affinity shuns the pool"),
        pytest.param(requiring("pool", "In", "canary", "rest"), [], True, id="its affinity allows both"),
        pytest.param({}, [{"key": "pool", "effect": "NoSchedule"}], False, id="does not tolerate the pool"),
        pytest.param(mounting("rest"), [], False, id="its volume is in another pool"),
        pytest.param(mounting("canary"), [], True, id="its volume is in the pool"),
    ],
)
def test_only_pods_that_can_run_in_the_pool_are_taken(spec, pool_taints, is_taken):
    nodes = [node("n1", labels={"pool": "canary"}), node("n2", labels={"pool": "rest", "disk": "ssd"})]
    nodes[0]["spec"] = {"taints": pool_taints}
    policy = POLICY + '[cluster]\nnode_selector = { pool = "canary" }'
    result, _ = admitted(selected(**spec), *nodes, *bound_volume("canary"), *bound_volume("rest"), policy=policy)
    assert result["spec"]["schedulerName"] == "berthd" if is_taken else result == selected(**spec)


_AMOUNTS = st.dictionaries(
    st.sampled_from(["cpu", "memory", BATCH_CPU, BATCH_MEMORY, "hugepages-2Mi"]),
    st.sampled_from(["0", "1", "250m", "2Gi"]),
)
_CONTAINERS = st.lists(
    st.fixed_dictionaries({"resources": st.fixed_dictionaries({"requests": _AMOUNTS, "limits": _AMOUNTS})}), max_size=2
)
_SURROUNDINGS = [
    limit_range(default={"cpu": "1"}),
    limit_range("least", min={"cpu": "1"}),
    limit_range("most", max={"cpu": "1"}),
    quota({"limits.memory": "1Gi"}),
]


@given(_CONTAINERS, _CONTAINERS, st.lists(st.sampled_from(_SURROUNDINGS), max_size=2))
def test_applying_it_twice_is_applying_it_once(containers, init_containers, surroundings):
    once, _ = admitted(selected(containers=containers, initContainers=init_containers), *surroundings)
    assert admitted(once, *surroundings)[0] == once


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ('labels = { "a b" = "c" }', "not a valid Kubernetes label"),
        ('labels = { "koordinator.sh/priority-class" = "koord-free" }', "is koord-batch and not koord-free"),
        ('owner_kinds = ["CronJob"]', "write Job"),
    ],
)
def test_a_profile_that_cannot_work_is_refused(keys, cause):
    with pytest.raises(BadInput, match=cause):
        parse_policy(f"[[admission.profiles]]\n{keys}")


async def review(daemon, subject, headers=None, **request):
    request = {
        "uid": "u-1",
        "kind": {"kind": subject["kind"]},
        "operation": "CREATE",
        "namespace": "default",
        "object": subject,
        **request,
    }
    async with daemon.http.post(
        "/v1/admission", json={"kind": "AdmissionReview", "request": request}, headers=headers
    ) as reply:
        response = (await reply.json())["response"]
    assert (response["uid"], response["allowed"]) == ("u-1", True)
    return json.loads(base64.b64decode(response.get("patch", "W10="))), response.get("warnings", [])


async def test_only_new_pods_are_patched_and_the_rest_get_warnings():
    async with embedded_daemon(POLICY) as daemon:
        await daemon.put(quota({"requests.cpu": "4"}))
        assert (await review(daemon, selected()))[0]
        assert await review(daemon, selected(), operation="UPDATE") == ([], [])
        escapes = f"berthd: ResourceQuota quota does not limit the cpu of batch pods; add requests.{BATCH_CPU} to it"
        job = workload("Job", "j", 1)
        for subject in (job, {"kind": "CronJob", "spec": {"jobTemplate": job}}, quota({"requests.cpu": "4"})):
            assert await review(daemon, subject) == ([], [escapes])
        assert await review(daemon, quota({"cpu": "4", f"requests.{BATCH_CPU}": "4"})) == ([], [])
        assert await review(daemon, workload("Deployment", "d", 1)) == ([], [])


@pytest.mark.parametrize(
    ("limits", "details"),
    [(limit_range("hidden", max={"memory": "777Mi"}), "777Mi"), (quota({"cpu": "4"}), "ResourceQuota hidden")],
    ids=["LimitRange", "ResourceQuota"],
)
async def test_only_a_caller_that_may_read_is_told_names_and_figures(tmp_path, caplog, limits, details):
    for right in ("read", "write"):
        (tmp_path / right).write_text(right * 8)
    clients = ", ".join(f'{{ token_file = "{right}", rights = ["{right}"] }}' for right in ("read", "write"))
    server = f'[server]\nlisten = "127.0.0.1:0"\nanonymous = ["write"]\nclients = [{clients}]'
    async with embedded_daemon(POLICY + server, tmp_path / "berthd.toml") as daemon:
        await daemon.put(limits | {"metadata": {"name": "hidden", "namespace": "default"}})
        for subject in (selected(), workload("Job", "j", 1)):
            for token in ("", "unknown" * 4, "write" * 8):
                told = str(await review(daemon, subject, {"Authorization": f"Bearer {token}"}))
                assert "berthd's log has the details" in told and "hidden" not in told and "777" not in told
            assert details in str(await review(daemon, subject, {"Authorization": f"Bearer {'read' * 8}"}))
    assert caplog.text.count(details) == 1


async def test_a_malformed_review_gets_a_clear_error_and_no_patch():
    async with embedded_daemon(POLICY) as daemon:
        for body in (b"", b"[]", b'{"request": {}}', b"[" * 100_000, b"\xff"):
            async with daemon.http.post("/v1/admission", data=body) as reply:
                assert (reply.status, "not an AdmissionReview" in (await reply.json())["error"]) == (400, True)
        for subject, cause in [
            (selected(cpu="lots"), "cpu: 'lots' is not a quantity"),
            (selected(containers="none"), "$.spec.containers"),
            ({"kind": "Pod"}, "missing required field"),
        ]:
            patch, warnings = await review(daemon, subject)
            assert (patch, "admitted unchanged" in warnings[0], cause in warnings[0]) == ([], True, True)


async def test_a_dry_run_takes_no_pod_from_kube_scheduler():
    async with embedded_daemon(POLICY, dry_run=True) as daemon:
        assert (await review(daemon, selected()))[0] == []
