"""Volumes in the fit check. tests/e2e/test_volume_fit.py compares the same rules with kube-scheduler."""

import json
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from berthd.decide.fit import fit_for
from berthd.decide.granting import Granted, grant
from berthd.decide.placeholders import placeholder_for
from berthd.decide.placement.pod import place
from berthd.decide.steps import Bind, Reserve
from berthd.decide.volumes.progress import Awaited, BindClaim, ClaimFailed, next_step
from berthd.explain.plan import offline_session
from berthd.model.assignments import CHOICES, VolumeAssignment, annotations_of
from berthd.model.formats.errors import BadInput
from berthd.model.formats.manifests import manifests_in
from berthd.model.pod import Pod
from berthd.model.policy.load import parse_policy
from berthd.model.storage import CLAIMS, VOLUMES
from berthd.state.cache import Cache
from berthd.state.session import Session
from berthd.state.snapshot import BindFailure
from berthd.state.views import Memo
from tests.support import storage as s
from tests.support.objects import node, pod
from tests.support.planning import NOW, fitting_nodes, placed, plan_of, session_of

NODES = [node("n1", labels={s.ZONE: "a"}), node("n2", labels={s.ZONE: "b"}), node("n3", labels={s.ZONE: "b"})]
CLASSES = [s.storage_class("local"), s.storage_class("csi", s.DRIVER), s.storage_class("now", s.DRIVER, "Immediate")]
BASE = NODES + CLASSES
SOLE = ("ReadWriteOncePod",)


def put(session, name):
    return place(session, session.snapshot.pod(f"default/{name}"))


def owned_by(name):
    return {"ownerReferences": [{"kind": "Pod", "name": name, "controller": True}]}


def after_failure(session, name, on, attempts=1):
    failures = {f"default/{name}": BindFailure(on, "failed", attempts, 0)}
    return Session(replace(session.snapshot, bind_failures=failures), session.policy, NOW)


@pytest.mark.parametrize(
    ("objects", "reason", "message"),
    [
        pytest.param([], "VolumeUnavailable", "PersistentVolumeClaim not found (claim data)", id="no claim"),
        pytest.param(
            [s.claim("data", "fats")],
            "VolumeUnavailable",
            "StorageClass not found (claim data, class fats)",
            id="no class",
        ),
        pytest.param(
            [s.claim("data", "now")],
            "VolumeUnavailable",
            "pod has unbound immediate PersistentVolumeClaims (claim data)",
            id="immediate",
        ),
        pytest.param(
            [s.claim("data", "csi", meta={"deletionTimestamp": "2026-01-01T00:00:00Z"})],
            "VolumeUnavailable",
            "PersistentVolumeClaim is being deleted (claim data)",
            id="terminating",
        ),
        pytest.param(
            s.bound(s.claim("data"), s.volume("pv"))[:1],
            "VolumeUnavailable",
            "PersistentVolumeClaim is bound to a PersistentVolume that does not exist (claim data, volume pv)",
            id="volume gone",
        ),
        pytest.param(
            [s.claim("data", size="20Gi"), s.volume("pv", on="n1")],
            "VolumeUnavailable",
            "didn't find available persistent volumes to bind (claim data requests 20Gi ReadWriteOnce of class local, "
            "which has no provisioner)",
            id="too small",
        ),
        pytest.param(
            [*s.bound(s.claim("data"), s.volume("pv", on="n1")), pod("big", 8, on="n1")],
            "VolumeUnavailable",
            "2 nodes: didn't match PersistentVolume's node affinity (n2: volume pv needs kubernetes.io/hostname=n1)",
            id="tied to a full node",
        ),
        pytest.param(
            s.bound(s.claim("data"), s.volume("pv", labels={s.ZONE: "c"})),
            "Unschedulable",
            "volume pv needs topology.kubernetes.io/zone=c",
            id="a node in its zone would help",
        ),
        pytest.param(
            [s.claim("data", "csi", "8Gi"), s.csi_driver(), s.capacity("pool", "csi", "5Gi", {s.ZONE: "a"})],
            "Unschedulable",
            "claim data requests 8Gi ReadWriteOnce of class csi; at most 5Gi can be provisioned",
            id="capacity",
        ),
        pytest.param(
            [s.claim("data", "far"), s.storage_class("far", s.DRIVER, zones=["z"])],
            "Unschedulable",
            "class far allows topology.kubernetes.io/zone=z",
            id="allowed topologies",
        ),
        pytest.param(
            [s.claim("data", "csi"), *(s.csi_node(f"n{n}", {s.DRIVER: 0}) for n in (1, 2, 3))],
            "Unschedulable",
            "would exceed the max volume count of disks.example.com (n1: needs 1 more, 0 of 0 attached)",
            id="attach limit",
        ),
        pytest.param(
            [*s.bound(s.claim("data", modes=SOLE), s.volume("pv")), s.pod_with("first", "data", on="n2")],
            "VolumeUnavailable",
            "ReadWriteOncePod access mode is already in use (n2: claim data, by default/first)",
            id="in use",
        ),
    ],
)
def test_a_pod_is_told_what_is_wrong_with_its_claim(objects, reason, message):
    refusal = put(session_of([*BASE, *objects, s.pod_with("p", "data")]), "p")
    assert message in str(refusal)
    assert refusal.condition_reason == reason


def test_each_claim_gets_the_smallest_volume_that_suits_it():
    volumes = [s.volume(f"pv-{size}", size=f"{size}Gi", on="n2") for size in (50, 2, 5, 9)]
    claims = [s.claim("large", size="4Gi"), s.claim("small", size="3Gi"), s.claim("made", "csi")]
    bound = put(session_of([*BASE, *volumes, *claims, s.pod_with("p", "large", "small", "made", "small")]), "p")
    assert (bound.node, annotations_of(bound.assignments)[CHOICES]) == ("n2", "large=pv-9,made=,small=pv-5")


@pytest.mark.parametrize("seed", range(30))
def test_no_volume_goes_to_two_claims_and_no_claim_to_two_places(seed):
    dice = random.Random(seed)
    hosts = {f"pv{n}": dice.choice(["n1", "n2", "n3", None]) for n in range(6)}
    volumes = [s.volume(name, dice.choice(["local", "csi"]), on=host) for name, host in hosts.items()]
    claims = [s.claim(f"c{n}", dice.choice(["local", "csi"])) for n in range(9)]
    pods = [s.pod_with(f"p{n}", *(f"c{c}" for c in dice.sample(range(9), dice.randint(1, 2)))) for n in range(12)]
    session = session_of([*BASE, *volumes, *claims, *pods])
    bound = [each for n in range(12) if isinstance(each := put(session, f"p{n}"), Pod)]
    choices = {
        (claim, volume or each.node)
        for each in bound
        for claim, volume in each.assignment(VolumeAssignment).volumes.items()
    }
    assert bound
    assert max(Counter(claim for claim, _ in choices).values()) == 1
    assert max(Counter(place for _, place in choices if place in hosts).values(), default=1) == 1
    assert all(
        hosts.get(v) in (None, each.node) for each in bound for v in each.assignment(VolumeAssignment).volumes.values()
    )


def test_granting_refuses_the_second_of_two_plans_that_chose_one_volume_and_undo_frees_it():
    objects = [s.volume("pv", on="n1"), s.claim("a"), s.claim("b"), s.pod_with("p", "a"), s.pod_with("q", "b")]
    session = session_of([*BASE, *objects])
    with session.trial():
        assert isinstance(grant(session, (Bind("default/p", "default/p", "n1"),)), Granted)
        assert "didn't find available persistent volumes" in str(
            grant(session, (Bind("default/q", "default/q", "n1"),))
        )
    assert fitting_nodes(session, "default/q") == ["n1"]


def test_room_held_for_a_preemptor_includes_its_volume():
    objects = [s.volume("pv", on="n1"), s.claim("a"), s.claim("b"), s.pod_with("p", "a"), s.pod_with("q", "b")]
    session = session_of([*BASE, *objects])
    assert isinstance(grant(session, (Reserve("default/p", "default/p", "n1", NOW + 60),)), Granted)
    assert (fitting_nodes(session, "default/p"), fitting_nodes(session, "default/q")) == (["n1"], [])


def test_evicting_a_user_frees_its_slot_and_its_claim_though_the_attachment_still_exists():
    victim = [*s.bound(s.claim("old", modes=SOLE), s.volume("pv")), s.pod_with("victim", "old", on="n1")]
    limited = [NODES[0], *CLASSES, s.csi_node("n1", {s.DRIVER: 1}), s.attachment("pv", "n1"), s.claim("new", "csi")]
    session = session_of([*limited, *victim, s.pod_with("slot", "new"), s.pod_with("claim", "old")])
    assert [put(session, name).resolvable_by_preemption for name in ("slot", "claim")] == [True, True]
    session.remove(session.snapshot.pod("default/victim"))
    assert [fitting_nodes(session, f"default/{name}") for name in ("slot", "claim")] == [["n1"], ["n1"]]


def test_a_volume_that_is_still_detaching_keeps_its_slot():
    limited = [NODES[0], *CLASSES, s.csi_node("n1", {s.DRIVER: 1}), s.attachment("pv", "n1"), s.volume("pv")]
    refusal = put(session_of([*limited, s.claim("new", "csi"), s.pod_with("p", "new")]), "p")
    assert ("1 of 1 attached" in str(refusal), refusal.resolvable_by_preemption) == (True, False)


def test_a_moved_pod_keeps_its_claims_but_gets_new_ephemeral_ones():
    kept = [
        *s.bound(s.claim("data", modes=SOLE), s.volume("pv1", on="n1")),
        s.pod_with("p", "data", on="n1", owner="a"),
    ]
    renewed = [*s.bound(s.claim("q-v0", meta=owned_by("q")), s.volume("pv2", on="n1")), s.volume("pv3", on="n3")]
    session = session_of([*BASE, *kept, *renewed, s.pod_with("q", s.ephemeral(), on="n1", owner="b")])
    targets = {}
    for name in ("p", "q"):
        running = session.snapshot.pod(f"default/{name}")
        session.remove(running)
        rows = fit_for(session, placeholder_for(running, f"move/{name}", running.owner.uid)).fitting()
        targets[name] = [session.table.names[row] for row in rows]
    assert targets == {"p": ["n1"], "q": ["n3"]}


def test_an_ephemeral_claim_must_belong_to_the_pod():
    pods = [s.pod_with(name, s.ephemeral("csi")) for name in ("mine", "theirs", "early")]
    claims = [s.claim("mine-v0", "csi", meta=owned_by("mine")), s.claim("theirs-v0", "csi", meta=owned_by("other"))]
    plan = plan_of([*BASE, *pods, *claims])
    assert list(placed(plan)) == ["mine"]
    assert {each["pod"]: each["why"] for each in plan["pending"]} == {
        "default/theirs": "an ephemeral volume's PersistentVolumeClaim was not created for this pod (claim theirs-v0)",
        "default/early": "waiting for the ephemeral volume controller to create the PersistentVolumeClaim "
        "(claim early-v0)",
    }


def test_choices_that_a_pod_brings_along_are_not_obeyed():
    forged = pod("p", meta={"annotations": {CHOICES: "data=pv"}})
    assert put(session_of([*BASE, forged]), "p").assignments == ()


def test_retries_after_failed_provisioning_reach_every_other_node():
    session = session_of([*BASE, s.claim("data", "csi"), s.pod_with("p", "data")])
    assert {put(after_failure(session, "p", "n1", attempts), "p").node for attempts in range(1, 12)} == {"n2", "n3"}


def test_after_a_timeout_the_pod_waits_without_room():
    asked = s.claim("data", "csi", meta={"annotations": {s.SELECTED_NODE: "n2"}})
    session = session_of([*BASE, asked, s.pod_with("p", "data")])
    assert fitting_nodes(session, "default/p") == ["n2"]
    assert "asked of disks.example.com for n2" in str(put(after_failure(session, "p", "n2"), "p"))


def _selected(name, version):
    return s.claim("data", meta={"resourceVersion": version, "annotations": {s.SELECTED_NODE: name} if name else {}})


@pytest.mark.parametrize(
    ("chosen", "was_asked", "now", "step"),
    [
        pytest.param("", False, [_selected(None, "1")], BindClaim, id="not asked yet"),
        pytest.param("", True, [_selected(None, "1")], Awaited, id="the write is not seen yet"),
        pytest.param("", True, [_selected("n1", "2")], Awaited, id="being made"),
        pytest.param("", True, [_selected(None, "3")], "provisioning failed", id="given back unseen"),
        pytest.param("", False, [_selected("n2", "2")], "being provisioned for n2", id="another scheduler was first"),
        pytest.param("", True, [], "was deleted", id="claim deleted"),
        pytest.param("", True, s.bound(s.claim("data"), s.volume("new"))[:1], Awaited, id="volume not seen yet"),
        pytest.param(
            "", True, s.bound(s.claim("data"), s.volume("new", on="n2")), "node affinity excludes", id="made elsewhere"
        ),
        pytest.param("", True, s.bound(s.claim("data"), s.volume("new", on="n1")), type(None), id="done"),
        pytest.param("pv", False, [s.claim("data"), s.volume("pv")], BindClaim, id="free"),
        pytest.param(
            "pv", False, [s.claim("data"), s.volume("pv", claimRef={"name": "x"})], "no longer free", id="taken"
        ),
        pytest.param("pv", True, [s.claim("data"), s.volume("pv", claimRef={"name": "data"})], Awaited, id="reserved"),
        pytest.param("pv", True, [s.claim("data")], "PersistentVolume pv was deleted", id="volume deleted"),
    ],
)
def test_next_step(chosen, was_asked, now, step):
    before, snapshot = session_of([_selected(None, "1"), s.volume("pv")]).snapshot, session_of([*NODES, *now]).snapshot
    asked = (
        BindClaim(before.objects(CLAIMS)["default/data"], before.objects(VOLUMES).get(chosen)) if was_asked else None
    )
    found = next_step(snapshot, "default/data", chosen, snapshot.state("n1").node, asked)
    assert isinstance(found, ClaimFailed) and step in found.why if isinstance(step, str) else isinstance(found, step)


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (s.claim("data", size="lots"), "storage: 'lots' is not a quantity"),
        (s.volume("pv", nodeAffinity=s.affinity("a", "b", operator="Near")), "operator 'Near'"),
    ],
)
def test_a_malformed_object_is_named(broken, cause):
    with pytest.raises(BadInput, match=cause):
        session_of([broken])


@pytest.mark.parametrize("seed", range(10))
def test_indexes_that_follow_changes_agree_with_fresh_ones(seed):
    dice, cache, memo = random.Random(seed), Cache(), Memo()
    claims = {f"{of_class}-{size}": (of_class, f"{size}Gi") for of_class in ("local", "csi") for size in (2, 6)}
    pods = [each for name, need in claims.items() for each in (s.claim(name, *need), s.pod_with(name, name))]

    def store(made, present=True):
        (manifest,) = manifests_in(json.dumps(made), "test")
        cache.put(manifest.kind, manifest.key, manifest.read() if present else None)

    for each in [*BASE, s.csi_driver(), *pods]:
        store(each)
    for _ in range(40):
        name, size, host = f"x{dice.randrange(5)}", f"{dice.randint(1, 9)}Gi", dice.choice(["n1", "n2", "n3"])
        made = dice.choice(
            [
                s.volume(name, size=size, on=host),
                s.volume(name, size=size),
                s.capacity(name, "csi", size, {s.HOSTNAME: host}),
            ]
        )
        store(made, present=dice.random() < 0.7)
        fresh = offline_session(cache.publish(NOW), parse_policy(""), NOW)
        following = Session(fresh.snapshot, fresh.policy, NOW, memo)
        for key in (f"default/{name}" for name in claims):
            assert fitting_nodes(following, key) == fitting_nodes(fresh, key)
