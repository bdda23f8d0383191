import json
import textwrap

import pytest

from berthd.model.formats.errors import BadInput
from berthd.model.queues.tree import Submission
from berthd.model.queues.yunikorn import parse_queue_file
from tests.support.objects import REPOSITORY
from tests.support.queues import queue, queues_yaml

EXAMPLE = (REPOSITORY / "config" / "queues.yaml").read_text()
CONFIG_MAP = f"apiVersion: v1\nkind: ConfigMap\ndata:\n  queues.yaml: |\n{textwrap.indent(EXAMPLE, '    ')}"


@pytest.mark.parametrize("text", [EXAMPLE, CONFIG_MAP, f"kind: Namespace\n---\n{CONFIG_MAP}"])
def test_the_example_loads_bare_or_in_a_config_map(text):
    tree, warnings = parse_queue_file(text, "q.yaml")
    services = tree.queues["root.services"]
    assert (warnings, services.settings.guaranteed) == ([], {"cpu": 40_000, "memory": 160 << 30})
    assert (services.is_shielded, services.delay_seconds, services.priority_from_above(1)) == (True, 5, 101)
    created = tree.place(Submission("", "web"))
    assert (created.path, created.settings.maximum["cpu"]) == ("root.namespaces.web", 8000)


@pytest.mark.parametrize(
    ("queues", "message"),
    [
        ([queue("a", 4, 2)], "queue root.a: guaranteed (vcore 4) may not exceed its max (2)"),
        (
            [queue("a", None, 2, [queue("b", children=[queue("c", None, 3)])])],
            "queue root.a.b.c: max (vcore 3) may not exceed the max of root.a (2)",
        ),
        (
            [queue("a", 3, None, [queue("b", 2), queue("c", children=[queue("d", 2)])])],
            "queue root.a: the sum of its children's guarantees (vcore 4) may not exceed its own guarantee (3)",
        ),
        ([queue("a", None, 3, [queue("b", 2), queue("c", 2)])], "(vcore 4) may not exceed the max of root.a (3)"),
        ([queue("a", "1.5")], "queue root.a: guaranteed: vcore: '1.5' is not a whole number"),
        ([queue("a", {"memory": "500m"})], "queue root.a: guaranteed: memory: '500m' is not a whole number"),
        ([queue("a", -1)], "'-1' is not a whole number"),
        ([queue("a.b")], "a queue under root: name 'a.b' must be 1 to 64"),
        ([queue("a"), queue("A")], "queue root.a is there twice"),
        ([queue("a", share_weight="-1")], "queue root.a: share.weight '-1' is not a number from 0 to 1000000"),
        ([queue("a") | {"weight": 2}], "queue root.a: a weight goes under properties, as share.weight"),
        ([queue("a", **{"preemption_min-runtime": "5"})], "preemption.min-runtime: '5' is not a duration"),
        ([queue("a") | {"submitacl": "ann, bob"}], "submitacl 'ann, bob' has a space in a list"),
        ([queue("a") | {"limits": [{"maxapplications": 1}]}], "limits: an entry needs users or groups"),
        ([queue("a") | {"maxapplications": -1}], "maxapplications: expected a whole number"),
        ([{"name": "a", "resources": {"guarenteed": {}}}], "did you mean guaranteed?"),
        ([{"name": "a", "queues": "b"}], "queue root.a: queues: expected a list"),
    ],
)
def test_an_invalid_queue_is_named_with_the_rule_that_it_breaks(queues, message):
    with pytest.raises(BadInput, match=r"^q\.yaml: ") as error:
        parse_queue_file(queues_yaml(*queues), "q.yaml")
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected one document"),
        ("[1]", "expected a mapping"),
        ("kind: ConfigMap", "has no data.queues.yaml"),
        ("partitions: [{queues: [{name: root, resources: {max: {vcore: 1}}}]}]", "root may not set resources"),
        (queues_yaml(queue("a"), placementrules=[{"name": "fixd"}]), "placement rule 1: name 'fixd' is not one of"),
        (queues_yaml(queue("a"), placementrules=[{"name": "tag"}]), "a tag rule needs a value"),
        (queues_yaml(queue("a"), placementrules=[{"name": "user", "filter": {"users": ["("]}}]), "not a regular exp"),
    ],
)
def test_other_faults_are_named(text, message):
    with pytest.raises(BadInput, match=message):
        parse_queue_file(text, "q.yaml")


def test_root_is_inserted_and_what_yunikorn_only_logs_is_a_warning():
    text = """partitions: [{name: default, queues: [{name: A, submitacl: bob, limits: [{users: [bob]}], properties: {
        preemption.delay: soon, x.y: z, preemption.policy: enabled, priority.offset: 2147483648}}]}]"""
    tree, warnings = parse_queue_file(text, "q.yaml")
    made = tree.queues["root.a"]
    assert (list(tree.queues), made.delay_seconds, made.priority_from_above(1)) == (["root", "root.a"], 30, 1)
    assert [warning.removeprefix("q.yaml: ").removesuffix(" (queue root.a)") for warning in warnings] == [
        "property 'x.y' is not enforced",
        "preemption.policy 'enabled' is not one of default, fence, disabled, so default applies",
        "preemption.delay 'soon' is not a duration above 0, so 30s applies",
        "priority.offset '2147483648' is not a 32-bit integer, so 0 applies",
        "without [queues] trust_user_info, no pod matches the users and groups in an ACL",
        "without [queues] trust_user_info, limits follow the user that a pod claims, unchecked",
    ]


@pytest.mark.parametrize("name", ["0042", "0x1f", "1_000", "12:30", "1e3", "no", "true"])
def test_names_and_figures_are_read_as_they_are_typed(name):
    text = f"""partitions:
    - placementrules:
      - name: fixed
        value: {name}
      queues:
      - name: {name}
        resources: {{max: {{vcore: 010}}}}"""
    leaf = parse_queue_file(text, "q.yaml")[0].place(Submission("", "ns"))
    assert (leaf.path, leaf.settings.maximum) == (f"root.{name}", {"cpu": 10_000})


BOB = json.dumps({"user": "bob.k", "groups": ["dev"]})
UNDER_P = {"create": True, "parent": {"name": "fixed", "value": "p"}}


@pytest.mark.parametrize(
    ("rule", "submission", "path"),
    [
        ({"name": "provided"}, Submission("root.P.Leaf", "ns"), "root.p.leaf"),
        ({"name": "provided"}, Submission("a", "ns"), "root.a"),
        ({"name": "provided"}, Submission("root.p", "ns"), "root.default"),
        ({"name": "provided"}, Submission("new", "ns"), "root.default"),
        ({"name": "provided", "create": True}, Submission("root.p.x.y", "ns"), "root.p.x.y"),
        ({"name": "provided", "create": True}, Submission("root.a.under-a-leaf", "ns"), "root.default"),
        ({"name": "provided", "create": True}, Submission("root.bad name", "ns"), "root.default"),
        ({"name": "user", **UNDER_P}, Submission("", "ns", user_info=BOB), "root.p.bob_dot_k"),
        ({"name": "user", **UNDER_P}, Submission("", "ns", user_info="{"), "root.p.nobody"),
        ({"name": "fixed", "value": "a", "filter": {"groups": ["dev"]}}, Submission("", "ns", (), BOB), "root.a"),
        ({"name": "fixed", "value": "a", "filter": {"groups": ["dev"]}}, Submission("", "ns"), "root.default"),
        (
            {"name": "fixed", "value": "a", "filter": {"type": "deny", "users": ["^b.*"]}},
            Submission("", "ns", (), BOB),
            "root.default",
        ),
        (
            {
                "name": "tag",
                "value": "namespace",
                **UNDER_P,
                "parent": {"name": "tag", "value": "namespace.parentqueue"},
            },
            Submission("", "ns", (("yunikorn.apache.org/parentqueue", "root.p"),)),
            "root.p.ns",
        ),
    ],
)
def test_placement_rules(rule, submission, path):
    text = queues_yaml(queue("default"), queue("a"), queue("p", children=[queue("leaf")]), placementrules=[rule])
    assert parse_queue_file(text, "q.yaml")[0].place(submission).path == path
