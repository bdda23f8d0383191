from berthd.decide.usage import expected_use
from tests.support.objects import node, pod
from tests.support.planning import NOW, fitting_nodes, session_of
from tests.support.usage import batch_pod, node_metric


def test_the_parts_of_a_nodes_expected_use():
    report = node_metric("n", {"web": (2, 0), "job": (3, 0), "gone": (1, 0)}, at=NOW)
    session = session_of([node("n"), pod("web", on="n"), batch_pod("job", on="n"), pod("new", 2, on="n"), report])
    use = expected_use(session.state("n"), session.policy.load_aware)
    cpu_milli = [part[0] for part in (use.measured, use.departed, use.unmeasured, use.batch_measured)]
    assert cpu_milli == [7000, 1000, 1700, 3000]


def test_a_node_reservation_does_not_lower_the_limit_since_use_includes_what_it_is_for():
    reserved = node("n", 10)
    reserved["metadata"]["annotations"] = {"node.koordinator.sh/reservation": '{"resources": {"cpu": "4"}}'}
    objects = [reserved, node_metric("n", system=(4, "1Gi"), at=NOW), pod("new", 2)]
    assert fitting_nodes(session_of(objects, "[load_aware]\nenable = true"), "default/new") == ["n"]
