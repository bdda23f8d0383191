"""Ten times the terms, namespaces or volumes cost at most about ten times the work."""

import random

import pytest

from berthd.decide.filters import terms
from berthd.decide.fit import fit_for
from berthd.decide.placement.cycle import Placed, schedule
from berthd.decide.queues.order import urgency
from tests.support import storage
from tests.support.large_objects import HOST, MAKERS, PREFERRED, REQUIRED, ZONE, busy_cluster, expression, term
from tests.support.objects import node, pod
from tests.support.planning import session_of
from tests.support.work import counting


def place_all(session, prefix):
    """Returns how many calls it took to place the pods whose names start so, and how many were placed."""
    pods = sorted((pod for pod in session.snapshot.unplaced.values() if pod.name.startswith(prefix)), key=urgency)
    with counting() as work:
        decisions = list(schedule(session, pods))
    return work.calls, sum(isinstance(decision, Placed) for decision in decisions)


@pytest.mark.parametrize("kind", sorted(MAKERS.keys() - {"claims"}))
def test_a_pod_that_is_ten_times_as_large(kind):
    def calls(size):
        objects = [*busy_cluster(6), *MAKERS[kind](size, "running", on="n0"), *MAKERS[kind](size, "odd")]
        return place_all(session_of(objects), "odd")[0]

    assert calls(600) < 12 * calls(60)


def test_a_running_pod_s_terms_cost_later_pods_nothing():
    def calls(size):
        odd = MAKERS["preferences against everybody"](size, "odd", on="n0")
        later = [pod(f"p{n}", "10m", meta={"labels": {"job": f"j{n}"}}) for n in range(30)]
        session = session_of([*busy_cluster(20), *odd, pod("first"), *later])
        place_all(session, "first")
        return place_all(session, "p")[0]

    assert calls(2000) < 1.2 * calls(20)


def test_the_same_labels_in_other_namespaces_cost_a_pod_little():
    def calls(namespaces):
        selector = {"topologyKey": HOST, "labelSelector": {"matchLabels": {"app": "web"}}}
        chart = {"owner": "web", "affinity": {"podAntiAffinity": {REQUIRED: [selector]}}}

        def replica(name, **options):
            return pod(name, "10m", "1Mi", meta={"labels": {"app": "web"}}, **chart, **options)

        running = [replica(f"s{n}/r{k}", on=f"n{(3 * n + k) % 100}") for n in range(namespaces) for k in range(3)]
        new = [replica(f"s{n}/new") for n in range(30)]
        session = session_of([*(node(f"n{n}") for n in range(100)), *running, replica("s0/first"), *new])
        place_all(session, "first")
        return place_all(session, "new")[0]

    assert calls(600) < 2 * calls(60)


@pytest.mark.parametrize("zones", [3, 1], ids=["volumes in every zone", "volumes in one zone"])
def test_ten_times_the_zonal_volumes(zones):
    def calls(count):
        objects = [
            storage.storage_class("local"),
            *(node(f"n{n}", 64, "1Ti", {ZONE: f"z{n % 3}"}) for n in range(count)),
        ]
        objects += [storage.volume(f"v{n}", nodeAffinity=storage.affinity(ZONE, f"z{n % zones}")) for n in range(count)]
        objects += [
            made for n in range(count + 3) for made in (storage.claim(f"c{n}"), storage.pod_with(f"p{n}", f"c{n}"))
        ]
        made, placed = place_all(session_of(objects), "p")
        assert placed == count
        return made

    assert calls(300) < 12 * calls(30)


@pytest.mark.parametrize("seed", range(12))
def test_grouped_terms_decide_as_separate_ones_do(seed, monkeypatch):
    rng = random.Random(seed)

    def random_term():
        operator = rng.choice(["In", "In", "In", "NotIn", "Exists", "DoesNotExist"])
        values = rng.sample("abcdefgh", rng.randint(1, 2)) if operator.endswith("In") else ()
        made = term(expression(rng.choice("xy"), operator, *values), key=rng.choice([HOST, HOST, HOST, ZONE, "absent"]))
        return made if rng.random() < 0.5 else {key: made[key] for key in ("topologyKey", "labelSelector")}

    def random_pod(name, **options):
        preferred = [{"weight": rng.randint(1, 9), "podAffinityTerm": random_term()} for _ in range(12)]
        anti = {REQUIRED: [random_term() for _ in range(rng.choice([0, 0, 2]))], PREFERRED: preferred[:6] * 2}
        labels = {key: rng.choice("abcdefgh") for key in "xy" if rng.random() < 0.7}
        affinity = {"podAffinity": {PREFERRED: preferred[6:]}, "podAntiAffinity": anti}
        return pod(f"{rng.choice('st')}/{name}", meta={"labels": labels}, affinity=affinity, **options)

    objects = [node(f"n{n}", labels={ZONE: f"z{n % 4}"}) for n in range(12)]
    objects += [random_pod(f"r{n}", on=f"n{n}") for n in range(8)] + [random_pod(f"p{n}") for n in range(8)]

    def verdicts(max_separate_terms):
        monkeypatch.setattr(terms, "_MAX_SEPARATE_TERMS", max_separate_terms)
        session = session_of(objects)
        fits = [fit_for(session, session.snapshot.unplaced[uid]) for uid in sorted(session.snapshot.unplaced)]
        refusals = [[type(fit.check(row)) for row in range(12)] for fit in fits]
        return refusals, [fit.scores(session.table.all_rows)["pod affinity"].tolist() for fit in fits]

    assert verdicts(0) == verdicts(1000)
