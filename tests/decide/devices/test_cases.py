"""berthd's verdicts against the real kube-scheduler's, with each allocation checked apart from the search."""

import gzip
import json
from collections import Counter

import pytest

from berthd.decide.devices.holdings import allocations_of
from berthd.decide.fit import fit_for
from berthd.model.devices.cel import evaluate
from berthd.model.devices.claims import RESOURCE_CLAIMS
from berthd.model.devices.classes import DEVICE_CLASSES
from tests.support.objects import DATA
from tests.support.planning import fitting_nodes, session_of

CASES = [json.loads(line) for line in gzip.decompress((DATA / "devices" / "cases.jsonl.gz").read_bytes()).splitlines()]


def check_devices(session, state, claim, results):
    """Each device is on the node, meets its request's selectors and the claim's constraints, and was free."""
    devices = {device.id: device for device in state.devices.devices} if results else {}
    requests = {option.name: option for options in claim.spec.requests for option in options}
    allocated = (other.allocation for other in session.snapshot.objects(RESOURCE_CLAIMS).values() if other.allocation)
    taken = {held.device_id for other in allocated for held in other.devices.results if not held.admin_access}
    assert len({result.device_id for result in results}) == len(results)
    for result in results:
        request = requests[result.request]
        selectors = session.snapshot.objects(DEVICE_CLASSES)[request.device_class].selectors + request.selectors
        assert all(evaluate(selector, [devices[result.device_id]]) == (True,) for selector in selectors)
        assert request.admin_access or result.device_id not in taken
    for constraint in claim.spec.constraints:
        bound = [devices[held.device_id] for held in results if requests[held.request].is_among(constraint.requests)]
        assert len({device.attributes[constraint.match_attribute] for device in bound}) <= 1


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_the_same_nodes_fit_as_for_kube_scheduler(case):
    session = session_of(case["objects"])
    assert fitting_nodes(session, case["pod"]) == case["fits"]
    pod = session.snapshot.pod(case["pod"])
    for node in case["fits"]:
        placed, ordinary = fit_for(session, pod).placed(session.table.rows[node]), Counter()
        found = {key.partition("/")[2]: allocation.devices.results for key, allocation in allocations_of(placed)}
        expected = {name: [result["request"] for result in results] for name, results in case["devices"][node].items()}
        assert {name: [result.request for result in results] for name, results in found.items()} == expected
        for name, results in found.items():
            ordinary.update(result.device_id for result in results if not result.admin_access)
            if not (claim := session.snapshot.objects(RESOURCE_CLAIMS)[f"{pod.namespace}/{name}"]).allocation:
                check_devices(session, session.state(node), claim, results)
        assert set(ordinary.values()) <= {1}
