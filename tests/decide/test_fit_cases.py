"""The fit check against kube-scheduler's own answers."""

import json

import pytest

from berthd.decide.fit import fit_for
from tests.support.objects import DATA, node, pod
from tests.support.planning import fitting_nodes, session_of

CASES = [json.loads(line) for line in (DATA / "fit/cases.jsonl").read_text().splitlines()]
CHARGES = json.loads((DATA / "kube-scheduler/effective-requests.json").read_text())


@pytest.fixture(scope="module")
def session():
    return session_of([json.loads((DATA / "fit/cluster.json").read_text()), *(case["pod"] for case in CASES)])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["pod"]["metadata"]["name"])
def test_the_same_nodes_fit_by_columns_and_one_by_one(session, case):
    key = "{namespace}/{name}".format(**case["pod"]["metadata"])
    fit = fit_for(session, session.snapshot.pod(key))
    assert fitting_nodes(session, key) == sorted(case["fits"])
    assert [name for row, name in enumerate(session.table.names) if not fit.check(row)] == sorted(case["fits"])
    assert sorted(session.table.names[row] for row in fit.ranked()) == sorted(case["fits"])


@pytest.mark.parametrize("case", CHARGES, ids=lambda case: case["case"])
def test_a_pod_is_charged_what_kube_scheduler_charges(case):
    bound = {"kind": "Pod", **case["pod"], "spec": {**case["pod"]["spec"], "nodeName": "n"}}
    left = 64_000 - case["cpu_milli"]
    session = session_of([node("n", cpu=64), bound, pod("exact", f"{left}m"), pod("over", f"{left + 1}m")])
    assert (fitting_nodes(session, "default/exact"), fitting_nodes(session, "default/over")) == (["n"], [])
