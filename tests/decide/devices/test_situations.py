"""The newer features of DRA, and what berthd does with devices beyond kube-scheduler. Outcomes are model-labelled."""

import itertools
import json
import random
from functools import partial

import pytest
from msgspec.structs import replace

from berthd.decide.devices import search
from berthd.decide.fit import EXTENDER_FILTERS, fit_for
from berthd.decide.granting import grant
from berthd.decide.shared_nodes import overfill
from berthd.decide.steps import Bind
from berthd.model.catalog import KINDS
from berthd.model.devices.cel import evaluate
from berthd.model.devices.claims import RESOURCE_CLAIMS
from berthd.model.devices.slices import RESOURCE_SLICES
from berthd.model.pod import PODS
from berthd.state.cache import Cache
from berthd.state.holds import Holds
from berthd.state.session import Session
from tests.support.commands import berthd
from tests.support.devices import (
    DRIVER,
    GPUS,
    NUMA_NODE,
    PCIE_ROOT,
    claim,
    claimant,
    device,
    device_class,
    given,
    holder,
    request,
    resource_slice,
    selecting,
    shareable,
    template,
    using,
)
from tests.support.moves import moved, policy
from tests.support.objects import node, pod
from tests.support.planning import NOW, fitting_nodes, placed, plan_of, session_of
from tests.support.queues import member, pod_group, policy_with, preempted, queue, tenant, why_pending
from tests.support.topology import aligned, node_topology


def planned(devices, *objects, policy="", **spec):
    return plan_of([node("n", 64), device_class(), resource_slice("n", devices, **spec), *objects], policy)


def test_shares_fill_one_device_before_the_next():
    pods = [
        made
        for name, share in zip("abcd", (600, 600, 400, 500), strict=True)
        for made in claimant(name, request(share=share))
    ]
    made = planned([shareable("g0"), shareable("g1")], *pods)
    assert given(made) == {"a": ["g0"], "b": ["g1"], "c": ["g0"]}
    assert "asks 1: 2 matched, 2 taken" in why_pending(made)["d"]


@pytest.mark.parametrize(
    ("request_policy", "share", "fitting"),
    [
        pytest.param(None, None, 1, id="no request takes it all"),
        pytest.param({"default": "250"}, None, 4, id="or the default"),
        pytest.param({"default": "200", "validValues": ["200", "500"]}, 201, 2, id="up to a valid value"),
        pytest.param({"default": "200", "validValues": ["200", "500"]}, 501, 0, id="above all valid values"),
        pytest.param({"default": "100", "validRange": {"min": "100", "step": "200"}}, 101, 3, id="up to a step"),
        pytest.param({"default": "300", "validRange": {"min": "300"}}, 1, 3, id="up to the least"),
        pytest.param({"default": "100", "validRange": {"min": "100", "max": "400"}}, 401, 0, id="above the most"),
    ],
)
def test_a_share_is_rounded_by_the_devices_policy(request_policy, share, fitting):
    pods = [made for name in "abcde" for made in claimant(name, request(share=share))]
    assert len(given(planned([shareable("g", {"value": "1000", "requestPolicy": request_policy})], *pods))) == fitting


def test_two_requests_share_a_device_unless_they_must_be_distinct():
    devices = [shareable(name) | {"attributes": {"id": {"string": name}}} for name in ("g0", "g1")]
    halves = request("x", share=500), request("y", share=500)
    assert given(planned(devices, *claimant("p", *halves))) == {"p": ["g0", "g0"]}
    distinct = [{"distinctAttribute": f"{DRIVER}/id"}]
    assert given(planned(devices, *claimant("p", *halves, constraints=distinct))) == {"p": ["g0", "g1"]}


def partition(name, slices):
    consumed = [{"counterSet": "card", "counters": {"slices": {"value": str(slices)}}}]
    return device(name, {"size": slices}, consumesCounters=consumed)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        pytest.param([2, 1], {"a": ["whole"]}, id="the whole card leaves no half"),
        pytest.param([1, 2, 1], {"a": ["left"], "c": ["right"]}, id="a half leaves only the other half"),
    ],
)
def test_partitions_share_their_counters(sizes, expected):
    def sized(size):
        return request(selectors=selecting(f"device.attributes['{DRIVER}'].size == {size}"))

    pods = [made for name, size in zip("abc", sizes, strict=False) for made in claimant(name, sized(size))]
    counters = [{"name": "card", "counters": {"slices": {"value": "2"}}}]
    devices = [partition("whole", 2), partition("left", 1), partition("right", 1)]
    assert given(planned(devices, *pods, sharedCounters=counters)) == expected
    assert given(planned(devices, *claimant("p", request(count=2)), sharedCounters=counters)) == {
        "p": ["left", "right"]
    }


TAINT = {"key": "broken", "effect": "NoSchedule"}
RULE = {
    "kind": "DeviceTaintRule",
    "metadata": {"name": "r"},
    "spec": {"deviceSelector": {"device": "g"}, "taint": TAINT},
}


@pytest.mark.parametrize(("taints", "rules"), [([TAINT], []), ([], [RULE])], ids=["by its driver", "by a rule"])
def test_a_tainted_device_needs_a_toleration(taints, rules):
    tolerant = request(tolerations=[{"key": "broken", "operator": "Exists"}])
    made = planned([device("g", taints=taints)], *rules, *claimant("a"), *claimant("b", tolerant))
    assert given(made) == {"b": ["g"]}
    assert "1 matched, 1 tainted" in why_pending(made)["a"]


@pytest.mark.parametrize(
    "objects",
    [
        pytest.param([resource_slice("n", [device("g", tomorrow=1)]), *claimant("p")], id="a device's"),
        pytest.param([resource_slice("n", 1, tomorrow=1), *claimant("p")], id="a slice's"),
        pytest.param([resource_slice("n", 1), *claimant("p", request(tomorrow=1))], id="a request's"),
        pytest.param([resource_slice("n", 1), *claimant("p"), device_class(tomorrow=1)], id="a class's"),
    ],
)
def test_a_field_that_berthd_does_not_implement_is_named(objects):
    has_class = any(made["kind"] == "DeviceClass" for made in objects)
    assert "`tomorrow`" in why_pending(plan_of([node("n"), *objects, *([] if has_class else [device_class()])]))["p"]


def test_a_selectors_error_refuses_that_node_alone():
    slices = [resource_slice("a", 1), resource_slice("b", [device("g", {"fast": True})])]
    fast = request(selectors=selecting(f"device.attributes['{DRIVER}'].fast"))
    made = plan_of([node("a"), node("b"), device_class(), *slices, *claimant("p", fast), *claimant("q", fast)])
    assert placed(made) == {"p": "b"}
    assert 'a selector failed (a: request gpu on device gpu-0: Key not found in map : "fast"' in why_pending(made)["q"]


@pytest.mark.parametrize(
    ("expression", "verdict"),
    [
        ("device.attributes['other.com'].?x.orValue(1) == 1", True),
        ("'other.com' in device.attributes && device.attributes['other.com'].x == 1", False),
        ("\"device.attributes['x']\".size() == 22", True),
        ("quantity('1Gi') == quantity('1024Mi') && sign(quantity('-1')) == -1", True),
        ("semver('v1.2', true).isGreaterThan(semver('1.2.0-rc.1'))", True),
        ("semver('1.0.0-2').isLessThan(semver('1.0.0-10'))", True),
        ("isSemver('1.2') || isQuantity('many')", False),
        ("quantity('1500m').asInteger() == 1", "the quantity is not an integer of 64 bits"),
        ("device.driver", "its result is not a boolean"),
    ],
)
def test_cel(expression, verdict):
    (published,) = session_of([resource_slice("n", 1)]).snapshot.objects(RESOURCE_SLICES).values()
    assert evaluate(expression, published.devices) == (verdict,)


@pytest.mark.parametrize("resource", ["example.com/gpu", "deviceclass.resource.kubernetes.io/gpu"])
def test_a_class_provides_an_extended_resource(resource):
    objects = [node("n"), device_class(extendedResourceName="example.com/gpu"), resource_slice("n", 2)]
    pods = [tenant(name, resources={resource: "1"}) for name in "ab"]
    assert given(plan_of([*objects, *holder("old", "n", "gpu-0"), *pods])) == {"a": ["gpu-1"]}
    session = session_of([*objects, pod("running", on="n", resources={resource: "1"}), *pods])
    assert overfill(session.state("n")) == []
    assert fit_for(session, session.snapshot.pod("default/a"), EXTENDER_FILTERS).check(0) is None


def test_a_device_plugin_takes_precedence_over_a_class():
    objects = [node("n", resources={"example.com/gpu": "1"}), device_class(extendedResourceName="example.com/gpu")]
    assert given(plan_of([*objects, tenant("p", resources={"example.com/gpu": "1"})])) == {"p": []}


def test_pods_that_share_a_claim_go_where_its_devices_are():
    slices = [resource_slice(name, 1) for name in "ab"]
    pods = [tenant(name, **using("c")) for name in "pqr"]
    made = plan_of(
        [node("a"), node("b"), device_class(), *slices, claim("c"), *pods],
        policy_with(queue("default", maximum={GPUS: 9})),
    )
    assert set(placed(made).values()) == {"a"} and given(made) == {name: ["gpu-0"] for name in "pqr"}


def test_a_device_that_many_nodes_reach_serves_once():
    fabric = resource_slice(None, 1, allNodes=True)
    assert len(placed(plan_of([node("a"), node("b"), device_class(), fabric, *claimant("p"), *claimant("q")]))) == 1


@pytest.mark.parametrize(
    ("devices", "running", "wanted", "victims"),
    [
        pytest.param(
            2, [*holder("x", "n", "gpu-0", priority=5), *holder("y", "n", "gpu-1")], request(), ["y"], id="lowest"
        ),
        pytest.param(
            2, [*holder("x", "n", "gpu-0"), tenant("y", on="n", age=1)], request(count=2), ["x"], id="holders only"
        ),
        pytest.param(
            [device("a100", {"large": True}), device("t4", {"large": False})],
            [*holder("x", "n", "a100", priority=5), *holder("y", "n", "t4")],
            request(selectors=selecting(f"device.attributes['{DRIVER}'].large")),
            ["x"],
            id="the one whose device matches",
        ),
        pytest.param(
            [shareable("g")],
            [*holder("x", "n", "g", share=300, priority=5), *holder("y", "n", "g", share=600)],
            request(share=700),
            ["y"],
            id="enough of a shared device",
        ),
        pytest.param(1, holder("x", "n", "gpu-0", priority=99), request(), None, id="not a higher priority"),
    ],
)
def test_a_pod_preempts_for_devices(devices, running, wanted, victims):
    made = planned(devices, *running, *claimant("new", wanted, priority=9))
    assert preempted(made) == ({"new": ("n", victims)} if victims else {})


def test_nobody_is_evicted_for_devices_that_are_about_to_be_given_back():
    _, left_behind = holder("gone", "n", "gpu-0")
    made = planned(2, left_behind, *holder("x", "n", "gpu-1"), *claimant("new", priority=9))
    assert preempted(made) == {} and "still allocated to pods that have ended" in why_pending(made)["new"]


@pytest.mark.parametrize(("last", "members_placed"), [(2, 6), (3, 0)])
def test_a_gang_gets_all_its_devices_or_none(last, members_placed):
    objects = [made for name in "ab" for made in (node(name, 64), resource_slice(name, 8))]
    for number, count in enumerate((4, 3, 3, 2, 2, last)):
        objects += claimant(f"m{number}", request(count=count), make=partial(member, group="g"))
    assert len(placed(plan_of([*objects, device_class(), pod_group("g", 6)]))) == members_placed


def located(name, zone, root):
    return device(name, {NUMA_NODE: zone, PCIE_ROOT: root})


LOCATED = [located("a", 0, "r0"), located("b", 1, "r2"), located("c", 0, "r1"), located("d", 1, "r2")]


@pytest.mark.parametrize(
    ("devices", "expected"),
    [(LOCATED, ["b", "d"]), (LOCATED[:3], ["a", "c"]), (LOCATED[:2], ["a", "b"])],
    ids=["one root", "one zone", "anywhere"],
)
def test_a_pods_devices_lie_close_together(devices, expected):
    assert given(planned(devices, *claimant("p", request(count=2)))) == {"p": expected}


def test_a_device_lies_in_the_zone_of_its_pods_cpus():
    made = planned(LOCATED, node_topology("n", "8-15"), *claimant("p", make=partial(aligned, cpu=4)))
    assert given(made) == {"p": ["b"]}


@pytest.mark.parametrize(
    "wanted",
    [
        request(count=3),
        request(count=None),
        {
            "name": "gpu",
            "firstAvailable": [
                {"name": "a", "deviceClassName": "gpu", "count": 3},
                {"name": "b", "deviceClassName": "nic"},
            ],
        },
    ],
    ids=["a count", "all", "an alternative"],
)
def test_a_queues_maximum_counts_devices_by_class(wanted):
    objects = [device_class("nic", "nic.example.com"), *claimant("p", wanted), *claimant("q", request(count=2))]
    made = planned(4, *objects, policy=policy_with(queue("default", maximum={GPUS: 2})))
    assert placed(made).keys() == {"q"}


def test_the_rescheduler_empties_a_node_of_devices():
    objects = [made for name in "ab" for made in (node(name), resource_slice(name, 2))]
    objects += [device_class(), *holder("p", "a", "gpu-0", owner="p"), *holder("q", "b", "gpu-0", cpu=5)]
    assert moved(plan_of(objects, policy())) == {"p": "b"}
    assert moved(plan_of([*objects, *holder("r", "b", "gpu-1")], policy())) == {}


def test_devices_stay_taken_while_the_watch_of_claims_lags_that_of_pods():
    first = session_of([node("n"), device_class(), resource_slice("n", 1), *claimant("p"), *claimant("q")])
    cache, holds = Cache(), Holds()
    for kind in KINDS:
        for key, value in first.snapshot.objects(kind).items():
            cache.put(kind, key, value)

    def session(later=0):
        return Session(holds.publish(cache.publish(NOW), NOW + later), first.policy, NOW + later)

    ((_, hold),) = grant(session(), (Bind("default/p", "uid-p", "n"),)).holds
    holds.take(hold)
    assert fitting_nodes(session(), "default/q") == []
    cache.put(PODS, "default/p", replace(first.snapshot.pod("default/p"), node="n"))
    assert session().snapshot.holds == {}
    assert fitting_nodes(session(), "default/q") == fitting_nodes(session(3600), "default/q") == []
    cache.put(PODS, "default/p", None)
    cache.put(RESOURCE_CLAIMS, "default/p", None)
    assert fitting_nodes(session(3600), "default/q") == ["n"]


def test_equal_devices_are_not_tried_in_every_combination(monkeypatch):
    monkeypatch.setattr(search, "_MAX_STEPS", 100)
    made = planned(15, *claimant("p", request("x", 8), request("y", 8)))
    assert "request y, asks 8: 15 matched, 8 needed by its other requests" in why_pending(made)["p"]


def test_the_search_agrees_with_trying_every_assignment():
    verdicts = []
    for seed in range(150):
        chance = random.Random(seed)
        kinds = [(chance.randrange(2), chance.randrange(3)) for _ in range(chance.randint(2, 6))]
        wanted = [(chance.choice([None, 0, 1]), chance.randint(1, 2)) for _ in range(chance.randint(1, 3))]
        bound = [index for index in range(len(wanted)) if chance.random() < 0.6]
        slots = [index for index, (_, count) in enumerate(wanted) for _ in range(count)]
        expected = any(
            all(wanted[slot][0] in (None, model) for slot, (model, _) in zip(slots, order, strict=True))
            and len({root for slot, (_, root) in zip(slots, order, strict=True) if slot in bound}) <= 1
            for order in itertools.permutations(kinds, len(slots))
        )
        devices = [device(f"g{index}", {"model": model, "root": root}) for index, (model, root) in enumerate(kinds)]
        requests = [
            request(
                f"r{index}",
                count,
                selectors=selecting(f"device.attributes['{DRIVER}'].model == {model}") if model is not None else [],
            )
            for index, (model, count) in enumerate(wanted)
        ]
        constraints = (
            [{"matchAttribute": f"{DRIVER}/root", "requests": [f"r{index}" for index in bound]}] if bound else []
        )
        assert bool(placed(planned(devices, *claimant("p", *requests, constraints=constraints)))) == expected, seed
        verdicts.append(expected)
    assert 30 < sum(verdicts) < 120


def saved(directory, *objects):
    (directory / "cluster.json").write_text(json.dumps(objects))
    return directory / "cluster.json"


def test_what_ifs_make_claims_from_templates_and_copy_a_nodes_devices(tmp_path):
    cluster = saved(
        tmp_path, node("a"), device_class(), resource_slice("a", 1), *holder("old", "a", "gpu-0", owner="old")
    )
    new = pod("new", resourceClaims=[{"name": "gpus", "resourceClaimTemplateName": "one"}])
    (tmp_path / "new.json").write_text(json.dumps([new, template("one")]))

    def outcome(*flags):
        return placed(berthd("plan", cluster, *flags, "-o", "json").json)

    assert outcome("--add", str(tmp_path / "new.json")) == {}
    assert outcome("--add", str(tmp_path / "new.json"), "--add-node", "a") == {"new": "a-new-1"}
    assert outcome("--drain", "a", "--add-node", "a") == {"old": "a-new-1"}


def test_the_commands_show_devices_and_who_holds_them(tmp_path):
    devices = [shareable("g0"), device("g1", taints=[TAINT])]
    cluster = saved(
        tmp_path,
        node("n", resources={"example.com/fpga": "4"}),
        device_class(),
        resource_slice("n", devices),
        *holder("x", "n", "g0", share=250),
    )
    assert "example.com/fpga 0/4, gpu.example.com 1/2" in berthd("get", "nodes", "-f", cluster).out
    explained = " ".join(berthd("explain", "node", "n", "-f", cluster).out.split())
    assert "g0 gpu.example.com default/x (share 250)" in explained and "tainted broken:NoSchedule" in explained
