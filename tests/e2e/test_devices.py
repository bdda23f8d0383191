"""ResourceClaims on the real API server and kube-controller-manager, with DRA's newer gates on. No driver runs."""

import pytest

from tests.support.devices import (
    DRIVER,
    claim,
    device,
    device_class,
    request,
    resource_slice,
    results_of,
    served_twice,
    shareable,
    template,
    using,
)
from tests.support.objects import node, pod
from tests.support.waiting import eventually, stays

FROM_TEMPLATE = {"resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": "one"}]}
CLAIMS = ("resource.k8s.io/v1", "ResourceClaim")


def status_of(cluster, name):
    return cluster.get(CLAIMS, name).get("status", {})


def test_a_claim_is_allocated_released_and_preempted_for(cluster, berthd):
    config = {"opaque": {"driver": DRIVER, "parameters": {"mode": "fast"}}}
    cluster.create_priority_class("high", 100)
    cluster.create(node("n"), device_class(config=[config]), resource_slice("n", 2), template("one"))
    cluster.start_controllers("resourceclaim-controller", "garbagecollector")
    berthd()
    cluster.create(*(pod(name, terminationGracePeriodSeconds=0, **FROM_TEMPLATE) for name in "abc"))
    eventually(lambda: len(cluster.bound()) == 2, "two pods to be bound")
    (waiting,) = {f"default/{name}" for name in "abc"} - cluster.bound().keys()
    cluster.wait_pending(waiting, "2 matched, 2 taken")
    stored = next(found for found in cluster.list(CLAIMS) if results_of(found))
    assert stored["metadata"]["finalizers"] == ["resource.kubernetes.io/delete-protection"]
    assert stored["status"]["allocation"]["devices"]["config"] == [
        {"source": "FromClass", "requests": ["gpu"], **config}
    ]
    assert stored["status"]["reservedFor"][0]["uid"] == stored["metadata"]["ownerReferences"][0]["uid"]

    cluster.delete("pods", min(cluster.bound()))
    cluster.wait_bound(waiting)
    cluster.create(pod("urgent", priorityClassName="high", **FROM_TEMPLATE))
    cluster.wait_bound("urgent")
    assert len(cluster.bound()) == 2 and served_twice(cluster.list(CLAIMS)) == []


def test_the_api_server_takes_shares_partitions_tolerations_and_extended_resources(cluster, berthd):
    half = [{"counterSet": "card", "counters": {"slices": {"value": "1"}}}]
    counters = [{"name": "card", "counters": {"slices": {"value": "1"}}}]
    tolerant = request(class_name="mig", tolerations=[{"key": "old", "operator": "Exists"}])
    rule = {"deviceSelector": {"driver": "mig.example.com"}, "taint": {"key": "old", "effect": "NoSchedule"}}
    cluster.create(
        node("n"),
        *(device_class(), resource_slice("n", [shareable("g")])),
        device_class("mig", "mig.example.com"),
        resource_slice(
            "n", [device(name, consumesCounters=half) for name in "xy"], "mig.example.com", sharedCounters=counters
        ),
        {"apiVersion": "resource.k8s.io/v1alpha3", "kind": "DeviceTaintRule", "metadata": {"name": "r"}, "spec": rule},
        device_class("fpga", "fpga.example.com", extendedResourceName="example.com/fpga"),
        resource_slice("n", 1, "fpga.example.com"),
        *(claim(name, request(share=500)) for name in ("half-1", "half-2")),
        *(claim("intolerant", request(class_name="mig")), claim("mig-1", tolerant), claim("mig-2", tolerant)),
    )
    cluster.create(*(pod(name, **using(name)) for name in ("half-1", "half-2", "intolerant", "mig-1")))
    cluster.create(pod("sharer", **using("half-1")), pod("plain", resources={"example.com/fpga": "1"}))
    berthd()
    for name in ("half-1", "half-2", "mig-1", "sharer", "plain"):
        cluster.wait_bound(name)
    cluster.create(pod("mig-2", **using("mig-2")))
    cluster.wait_pending("mig-2", "2 matched, 2 taken")
    cluster.wait_pending("intolerant", "2 tainted")
    (share,) = results_of(cluster.get(CLAIMS, "half-1"))
    assert share["consumedCapacity"] == {"share": "500"} and share["shareID"]
    assert {consumer["name"] for consumer in status_of(cluster, "half-1")["reservedFor"]} == {"half-1", "sharer"}
    named = cluster.get("pods", "plain")["status"]["extendedResourceClaimStatus"]
    (result,) = results_of(cluster.get(CLAIMS, named["resourceClaimName"]))
    mapping = {"containerName": "app", "resourceName": "example.com/fpga", "requestName": result["request"]}
    assert named["requestMappings"] == [mapping]


def test_a_pod_waits_for_its_devices_binding_conditions(cluster, berthd):
    attached = device("g", bindingConditions=["Attached"], bindingFailureConditions=["Failed"], bindsToNode=True)
    cluster.create(node("n"), device_class(), resource_slice(None, [attached], allNodes=True), claim("c"))
    cluster.create(pod("p", **using("c")))
    berthd()

    def report(condition):
        eventually(
            lambda: "allocation" in (status := status_of(cluster, "c")) and not status.get("devices"),
            "a new allocation",
        )
        fields = {"type": condition, "status": "True", "reason": "Test", "lastTransitionTime": "2026-01-01T00:00:00Z"}
        reported = {"driver": DRIVER, "pool": "fabric", "device": "g", "conditions": [fields | {"message": ""}]}
        cluster.patch(CLAIMS, "c", {"status": {"devices": [reported]}}, "status")

    report("Failed")
    stays(lambda: not cluster.bound(), "the pod to wait")
    report("Attached")
    assert cluster.wait_bound("p") == "n"


def test_a_failed_bind_gives_the_devices_back(cluster, berthd, proxy):
    cluster.create(node("n"), device_class(), resource_slice("n", 1), claim("first"), claim("second"))
    cluster.create(pod("first", **using("first")))
    proxy.refuse("pods/first/binding", 403)
    berthd(kubeconfig=proxy.kubeconfig())
    eventually(lambda: proxy.seen("pods/first/binding"), "the first bind")
    cluster.create(pod("second", **using("second")))
    cluster.wait_bound("second")
    assert not results_of(cluster.get(CLAIMS, "first"))


@pytest.mark.parametrize("loses_its_room", [False, True])
def test_a_crash_between_the_claim_and_the_bind_loses_no_device(cluster, berthd, proxy, loses_its_room):
    cluster.create(node("a", 2), device_class(), resource_slice("a", 1), claim("c"))
    cluster.create(pod("p", 2, **using("c")))
    proxy.delay("pods/p/binding", 600)
    first = berthd(kubeconfig=proxy.kubeconfig())
    eventually(lambda: results_of(cluster.get(CLAIMS, "c")), "the allocation")
    first.kill()
    cluster.delete("leases", "kube-system/berthd")
    cluster.create(node("b", 2), resource_slice("b", 1), *([pod("squatter", 2, on="a")] if loses_its_room else []))
    berthd()
    host = cluster.wait_bound("p")
    assert host == ("b" if loses_its_room else "a")
    assert [result["pool"] for result in results_of(cluster.get(CLAIMS, "c"))] == [host]


def test_no_device_serves_twice_through_lost_replies_and_a_kill(cluster, berthd, proxy):
    hosts = [f"n{number}" for number in range(5)]
    cluster.create(device_class(), *(made for host in hosts for made in (node(host, 64), resource_slice(host, 8))))
    cluster.create_all([claim(f"c{number}") for number in range(50)])
    cluster.create_all([pod(f"p{number}", **using(f"c{number}")) for number in range(50)])
    proxy.lose_reply("PATCH .*resourceclaims/.*/status", every=5)
    held_up = proxy.delay("/binding", 600, every=2)
    daemon = berthd(kubeconfig=proxy.kubeconfig())
    eventually(lambda: len(cluster.bound()) >= 5, "some binds")
    daemon.kill()
    held_up.end()
    daemon.restart()
    eventually(lambda: len(cluster.bound()) == 40, "every device to be used")
    claims = {found["metadata"]["name"]: found for found in cluster.list(CLAIMS)}
    assert served_twice(claims.values()) == []
    for key, host in cluster.bound().items():
        assert [result["pool"] for result in results_of(claims[key.replace("default/p", "c")])] == [host]
