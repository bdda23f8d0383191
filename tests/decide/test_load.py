import pytest
from msgspec.structs import replace

from berthd.decide.batch import Degraded
from berthd.decide.filters.batch import NoOffer, WouldBeRelieved
from berthd.decide.filters.load import TooBusy
from berthd.decide.fit import fit_for
from tests.support.objects import node, pod
from tests.support.planning import NOW, session_of
from tests.support.usage import BATCH_CPU, BATCH_MEMORY, batch_pod, node_metric

LOAD = "[load_aware]\nenable = true\n"
BATCH = "[batch]\nenable = true\n"


def fit_of(objects, policy):
    session = session_of(objects, policy)
    fit = fit_for(session, session.snapshot.pod("default/new"))
    assert fit.fitting() == [row for row in range(len(session.table)) if fit.check(row) is None]
    return session, fit


def using(name, cpu, age=0, pods=None):
    return node_metric(name, pods, total=(cpu, "1Gi"), at=NOW - age)


@pytest.mark.parametrize(
    ("objects", "verdict"),
    [
        pytest.param([using("n", "4800m")], None, id="exactly at the limit"),
        pytest.param([using("n", "4801m")], TooBusy("cpu", 4801, 0, 1700, 6500, 0, 10000), id="busy but unrequested"),
        pytest.param([using("n", 9, age=181)], None, id="an old report counts for nothing"),
        pytest.param([], None, id="nor does a missing one"),
        pytest.param([using("n", 2, pods={"a": (1, 0)}), pod("a", 4, on="n")], None, id="a measured pod"),
        pytest.param(
            [using("n", 2), pod("a", 4, on="n")], TooBusy("cpu", 2000, 3400, 1700, 6500, 4000, 10000), id="a new pod"
        ),
        pytest.param(
            [node_metric("n", {"a": (4, 0)}, at=NOW)], TooBusy("cpu", 5000, 0, 1700, 6500, 0, 10000), id="only parts"
        ),
    ],
)
def test_filtering_by_use(objects, verdict):
    assert fit_of([node("n", 10), pod("new", 2), *objects], LOAD)[1].check(0) == verdict


def test_use_plays_no_part_unless_enabled_or_for_a_daemon_set():
    agent = pod("new", 2, owner="agent")
    agent["metadata"]["ownerReferences"][0]["kind"] = "DaemonSet"
    assert fit_of([node("n", 10), pod("new", 2), using("n", 9)], "")[1].check(0) is None
    assert fit_of([node("n", 10), agent, using("n", 9)], LOAD)[1].check(0) is None


def test_a_refusal_says_whether_requests_or_use_caused_it():
    objects = [node("busy", 10), using("busy", 9), node("idle", 10), using("idle", 1), pod("a", 9, on="idle")]
    why = str(fit_of([*objects, pod("new", 2)], LOAD)[1].why_not())
    assert "insufficient cpu (idle: asks 2, 1 free: 9 of 10 requested, 1 measured in use)" in why
    assert "measured cpu use is too high (busy: 9 measured + 0 estimated for new pods + 1700m for this one" in why
    assert "over the limit of 6500m; 0 of 10 requested" in why


def test_a_burst_does_not_pile_onto_the_idle_node():
    session, fit = fit_of([node("a", 10), using("a", 4), node("b", 10), using("b", 0), pod("new", 2)], LOAD)
    placed, template = [], session.snapshot.pod("default/new")
    while (row := next(fit.ranked(), None)) is not None:
        placed.append(session.table.names[row])
        session.add(replace(template, uid=str(len(placed))).placed_on(placed[-1]))
    assert (placed[0], sorted(placed)) == ("b", ["a", "b", "b", "b"])


def offering(**options):
    return node("n", 10, resources={BATCH_CPU: "4000", BATCH_MEMORY: "8Gi"}, **options)


@pytest.mark.parametrize(
    ("policy", "reports", "cause"),
    [
        pytest.param(BATCH, [using("n", 1, age=180)], None, id="fresh"),
        pytest.param(BATCH, [using("n", 1, age=901)], Degraded.STALE, id="stale"),
        pytest.param(BATCH, [], Degraded.NO_REPORT, id="silent"),
        pytest.param(BATCH + "[[batch.pools]]\nenable = false", [using("n", 1)], Degraded.NOT_ENABLED, id="left out"),
        pytest.param("", [], None, id="somebody else's figures"),
    ],
)
def test_old_figures_on_the_node_take_no_batch_pod(policy, reports, cause):
    refusal = fit_of([offering(), batch_pod("new"), *reports], policy)[1].check(0)
    assert (refusal.cause if isinstance(refusal, NoOffer) else refusal) == cause
    assert fit_of([offering(), pod("new"), *reports], policy)[1].check(0) is None


def test_no_batch_pod_goes_where_it_would_be_evicted():
    objects = [offering(), batch_pod("new"), node_metric("n", system=("9500m", "1Gi"), at=NOW)]
    assert fit_of(objects, BATCH)[1].check(0) is None
    assert isinstance(fit_of(objects, BATCH + "[relief]\nenable = true")[1].check(0), WouldBeRelieved)
