"""Where GPU pods go, where other pods do not, and what the rescheduler frees."""

import random

import pytest

from berthd.decide.fit import fit_for
from berthd.explain.plan import finish, simulate
from berthd.state.session import Session
from berthd.state.views import Memo
from tests.support.devices import claimant, device_class, given, holder, request, resource_slice, shareable
from tests.support.moves import moved, policy, replica, replica_set, why_stays
from tests.support.objects import node
from tests.support.planning import placed, plan_of, session_of
from tests.support.queues import tenant

GPU = "nvidia.com/gpu"
ON_A = {"kubernetes.io/hostname": "a"}
STRATEGIES = ["spread", "pack", "least-fragmentation"]


def strategy(name):
    return f'[scheduler]\nstrategy = "{name}"\n'


class Plugin:
    @staticmethod
    def nodes(*names, gpus=8):
        return [node(name, 96, "1000Gi", resources={GPU: str(gpus)}) for name in names]

    @staticmethod
    def pending(name, gpus, cpu=4, **more):
        return [tenant(name, cpu=cpu, resources={GPU: str(gpus)}, **more)]

    @classmethod
    def running(cls, name, on, gpus, cpu=4):
        return cls.pending(name, gpus, cpu, on=on, owner=name)


class Claims:
    @staticmethod
    def nodes(*names, gpus=8):
        made = [made for name in names for made in (node(name, 96, "1000Gi"), resource_slice(name, gpus))]
        return [device_class(extendedResourceName=GPU), *made]

    @staticmethod
    def pending(name, gpus, cpu=4, **more):
        return claimant(name, request(count=gpus), cpu=cpu, **more)

    @staticmethod
    def running(name, on, gpus, cpu=4):
        return holder(name, on, *(f"gpu-{number}" for number in range(gpus)), cpu=cpu, owner=name)


class ExtendedResourceOfAClass(Claims):
    pending = Plugin.pending


any_gpus = pytest.mark.parametrize("gpus", [Plugin, Claims, ExtendedResourceOfAClass])
any_strategy = pytest.mark.parametrize("name", STRATEGIES)


@any_gpus
@any_strategy
@pytest.mark.parametrize("owner", [None, "web"])
def test_small_pods_leave_a_whole_node_for_a_large_one(gpus, name, owner):
    meta = {"owner": owner, "labels": {"app": "web"}}
    small = [made for number in range(4) for made in gpus.pending(f"small-{number}", 1, **meta)]
    objects = [*gpus.nodes("a", "b", "c", "d"), replica_set("web", 4), *small, *gpus.pending("whole", 8, age=1)]
    nodes = placed(plan_of(objects, strategy(name)))
    assert nodes.pop("whole") not in nodes.values()
    assert len(nodes) == 4 and len(set(nodes.values())) == 1


@any_gpus
@pytest.mark.parametrize("name", ["spread", "pack"])
@pytest.mark.parametrize("hog_is_on", "ab")
def test_gpus_in_use_count_for_more_than_cpus(gpus, name, hog_is_on):
    hog = tenant("hog", cpu=40, memory="300Gi", on=hog_is_on)
    objects = [*gpus.nodes("a", "b"), hog, *gpus.running("g", "b", 4), *gpus.pending("new", 1)]
    assert placed(plan_of(objects, strategy(name))) == {"new": "b"}


@any_gpus
@any_strategy
def test_pods_without_gpus_go_to_gpu_nodes_last(gpus, name):
    pods = [tenant(f"p{number}", cpu=2, owner="web", labels={"app": "web"}) for number in range(5)]
    objects = [*gpus.nodes("gpu"), *gpus.running("g", "gpu", 8), node("plain"), replica_set("web", 5), *pods]
    assert list(placed(plan_of(objects, strategy(name))).values()) == ["plain"] * 4 + ["gpu"]


@any_strategy
def test_what_a_pod_prefers_outranks_packing(name):
    on_b = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["b"]}]}
    prefers = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": on_b}]}}
    objects = [*Plugin.nodes("a", "b"), node("plain"), *Plugin.running("g", "a", 1)]
    objects += [*Plugin.pending("p", 1, affinity=prefers), tenant("q", affinity=prefers)]
    assert placed(plan_of(objects, strategy(name))) == {"p": "b", "q": "b"}


@pytest.mark.parametrize(
    ("resource", "settings", "is_gpu"),
    [
        ("amd.com/gpu", "", True),
        ("devices.kubevirt.io/kvm", "", False),
        ("example.com/fpga", 'gpu_resources = ["*/fpga"]', True),
        (GPU, "gpu_resources = []", False),
    ],
)
def test_only_gpus_are_scored(resource, settings, is_gpu):
    session = session_of([node("a", resources={resource: "4"}), node("b"), tenant("p")], f"[devices]\n{settings}")
    fit = fit_for(session, session.snapshot.pod("default/p"))
    assert ("gpus" in fit.scores(fit.candidates())) == is_gpu


def shared_nodes(*names, gpus=2):
    slices = [resource_slice(name, [shareable(f"gpu-{number}") for number in range(gpus)]) for name in names]
    return [device_class(), *(node(name, 96, "1000Gi") for name in names), *slices]


def sharer(name, on, gpu, share, **more):
    return holder(name, on, f"gpu-{gpu}", share=share, **{"owner": name, **more})


@any_strategy
def test_a_share_goes_to_a_gpu_that_is_in_use(name):
    objects = [*shared_nodes("a", "b", "c"), *sharer("x", "a", 0, 1000), *sharer("y", "b", 1, 600)]
    plan = plan_of([*objects, *claimant("p", request(share=400))], strategy(name))
    assert (placed(plan), given(plan)) == ({"p": "b"}, {"p": ["gpu-1"]})


@pytest.mark.parametrize(
    ("name", "typical_share", "gpu"),
    [
        pytest.param("pack", 500, "gpu-0", id="best fit takes the fuller GPU"),
        pytest.param("least-fragmentation", 500, "gpu-1", id="500 stay free for the pods of 500"),
        pytest.param("least-fragmentation", 600, "gpu-0", id="600 stay free for the pods of 600"),
    ],
)
@pytest.mark.parametrize("typical_pods_run", [True, False])
def test_a_share_leaves_the_gap_that_typical_pods_fit(name, typical_share, gpu, typical_pods_run):
    objects = [*shared_nodes("a"), *sharer("x", "a", 0, 500), *sharer("y", "a", 1, 400)]
    objects += [*shared_nodes("full", gpus=60)[1:], *claimant("p", request(share=300), nodeSelector=ON_A)]
    for number in range(60):
        waiting = claimant(f"t{number}", request(share=typical_share), age=1)
        objects += sharer(f"t{number}", "full", number, typical_share) if typical_pods_run else waiting
    assert given(plan_of(objects, strategy(name)))["p"] == [gpu]


@any_gpus
def test_least_fragmentation_strands_no_gpu_without_cpus(gpus):
    objects = [*gpus.nodes("a", "b"), *gpus.running("x", "a", 6, cpu=56), *gpus.running("y", "b", 4, cpu=4)]
    objects += gpus.pending("greedy", 1, cpu=39)
    objects += [made for number in range(5) for made in gpus.pending(f"p{number}", 1, cpu=10, age=1)]
    assert len(placed(plan_of(objects, strategy("pack")))) == 5
    assert len(placed(plan_of(objects, strategy("least-fragmentation")))) == 6


@pytest.mark.parametrize("seed", range(3))
def test_columns_kept_from_other_sessions_change_no_decision(seed):
    chance, memo = random.Random(seed), Memo()
    for _ in range(4):
        objects = shared_nodes(*chance.sample("abcdef", chance.choice([4, 5])), gpus=chance.choice([2, 4]))
        for number in range(25):
            share, cpu = chance.choice([200, 300, 500, 700, 1000]), chance.choice([1, 10, 30])
            objects += claimant(f"p{number}", request(share=share), cpu=cpu)
        fresh = session_of(objects, strategy("least-fragmentation"))
        kept = Session(fresh.snapshot, fresh.policy, fresh.now, memo)
        assert finish(simulate(kept)).placements == finish(simulate(fresh)).placements != []


@pytest.mark.parametrize("gpus", [Plugin, Claims])
def test_the_rescheduler_empties_the_node_whose_gpus_are_idle(gpus):
    objects = [*gpus.nodes("a", "b"), *gpus.running("one", "a", 1, cpu=60), *gpus.running("six", "b", 6, cpu=1)]
    plan = plan_of(objects, policy())
    assert moved(plan) == {"one": "b"}
    assert why_stays(plan, "b") == "it is 50% full, above the threshold of 50%"


def test_a_moved_pod_without_gpus_keeps_off_gpu_nodes():
    objects = [*Plugin.nodes("gpu"), *Plugin.running("g", "gpu", 7, cpu=80), node("a"), node("b")]
    assert moved(plan_of([*objects, replica("p", "a"), replica("q", "b", 5)], policy())) == {"p": "b"}


@pytest.mark.parametrize(
    ("on_source", "on_target", "moves"),
    [
        pytest.param([300], 600, {"p0": "b"}, id="a share joins another"),
        pytest.param([200, 200], 600, {"p0": "b", "p1": "b"}, id="all the shares of a GPU go"),
        pytest.param([200, 300], 600, {}, id="none goes if one would stay, though the target has an idle GPU"),
        pytest.param([550], 400, {}, id="a GPU above the threshold stays"),
    ],
)
def test_the_rescheduler_frees_shared_gpus(on_source, on_target, moves):
    objects = [*shared_nodes("a", "b", gpus=3), *sharer("pinned-a", "a", 0, 1000, owner=None)]
    objects += [*sharer("pinned-b", "b", 0, 1000, owner=None), *sharer("q", "b", 1, on_target, owner=None)]
    objects += [made for number, share in enumerate(on_source) for made in sharer(f"p{number}", "a", 1, share)]
    plan = plan_of(objects, policy())
    assert moved(plan) == moves
    if moves:
        assert plan["rescheduling"][0]["summary"].endswith("to free 1 shared GPU")
        assert plan["rescheduling"][0]["gains"] == [{"node": "a", "what": "frees gpu-1 of a"}]
