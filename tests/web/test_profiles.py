"""The webhook applies Koordinator's ClusterColocationProfiles."""

import pytest

from berthd.decide.webhook.patches import strategic_merge
from berthd.model.batch.profiles import read_profile
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import MID_CPU, MID_MEMORY
from tests.support.objects import node, pod
from tests.support.usage import BATCH_CPU, BATCH_MEMORY
from tests.support.webhook import admitted, profile, resources_of
from tests.support.workloads import limit_range

POLICY = '[batch]\nenable = true\n[scheduler]\nnames = ["berthd", "koord-scheduler"]'
CLASS, QOS = "koordinator.sh/priority-class", "koordinator.sh/qosClass"
ORDINARY, BATCH = {"cpu": "2", "memory": "1Gi"}, {BATCH_CPU: "2000", BATCH_MEMORY: "1Gi"}
EXECUTOR = pod("p", 2, meta={"labels": {"role": "executor"}}, schedulerName="default-scheduler")
MID_NODE = node("mid")
MID_NODE["status"]["allocatable"] = MID_NODE["status"]["allocatable"] | {MID_CPU: "8000"}
CLASSES = [
    {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}, "value": value}
    for name, value in {"batch": 5500, "mid": 7500, "prod": 9500}.items()
]
KEEPS_RESOURCES = {"config.koordinator.sh/skip-update-resources": ""}


def after(*objects, subject=EXECUTOR, policy=POLICY, **options):
    return admitted(subject, *CLASSES, *objects, policy=policy, **options)


def role(operator):
    return {"matchExpressions": [{"key": "role", "operator": operator, "values": ["executor"]}]}


@pytest.mark.parametrize(
    ("objects", "requests"),
    [
        pytest.param([profile(priorityClassName="batch")], BATCH, id="the batch band of priorities"),
        pytest.param([profile(qosClass="BE")], BATCH, id="BE with no class"),
        pytest.param([profile(labels={CLASS: "koord-batch"}, priorityClassName="prod")], BATCH, id="the label wins"),
        pytest.param([profile(priorityClassName="mid"), MID_NODE], {MID_CPU: "2000", MID_MEMORY: "1Gi"}, id="Mid"),
        pytest.param([profile(priorityClassName="mid")], ORDINARY, id="Mid that no node offers"),
        pytest.param([profile(priorityClassName="prod", qosClass="LS")], ORDINARY, id="prod"),
        pytest.param([profile(labels={CLASS: "koord-free"}, qosClass="BE")], ORDINARY, id="free has no resources"),
        pytest.param([profile(qosClass="BE", selector=role("In"))], BATCH, id="an expression selects it"),
        pytest.param([profile(qosClass="BE", selector=role("NotIn"))], ORDINARY, id="an expression does not"),
        pytest.param([profile(qosClass="BE", namespaceSelector=role("In"))], ORDINARY, id="another namespace"),
        pytest.param([profile("b", qosClass="BE"), profile("a", qosClass="LS")], BATCH, id="the last name wins"),
        pytest.param([profile("a", qosClass="BE"), profile("b", qosClass="LS")], ORDINARY, id="also the other way"),
        pytest.param([profile(meta={"annotations": KEEPS_RESOURCES}, qosClass="BE")], ORDINARY, id="told not to"),
        pytest.param([profile(qosClass="BE", probability=0)], ORDINARY, id="no chance"),
    ],
)
def test_the_resulting_class_decides_the_resources(objects, requests):
    result, _ = after(*objects)
    assert (resources_of(result)["requests"], result["spec"]["schedulerName"]) == (requests, "berthd")
    assert after(*objects, subject=result, uid="another")[0] == result


def test_every_field_of_a_profile_is_applied_once():
    whole = profile(
        qosClass="BE",
        priorityClassName="batch",
        koordinatorPriority=7,
        schedulerName="koord-scheduler",
        labels={"team": "data"},
        annotations={"note": "a"},
        labelKeysMapping={"role": "copy"},
        annotationKeysMapping={"note": "copy"},
        labelSuffixes={"team": "-batch", "absent": "-batch"},
        patch={"spec": {"terminationGracePeriodSeconds": 5, "containers": [{"name": "app", "tty": True}]}},
    )
    result, warnings = after(whole)
    own = {"role": "executor", "copy": "executor", "team": "data-batch", "koordinator.sh/priority": "7"}
    assert (result["metadata"]["labels"], warnings) == (own | {QOS: "BE", CLASS: "koord-batch"}, ())
    assert result["metadata"]["annotations"].items() >= {"note": "a", "copy": "a"}.items()
    assert result["spec"] == {
        "schedulerName": "koord-scheduler",
        "priorityClassName": "batch",
        "priority": 5500,
        "preemptionPolicy": "PreemptLowerPriority",
        "terminationGracePeriodSeconds": 5,
        "containers": [{"name": "app", "image": "pause", "tty": True, "resources": {"requests": BATCH}}],
    }
    assert after(whole, subject=result)[0] == result


def test_a_probability_takes_about_that_share_and_a_pod_draws_only_once():
    canary = profile(qosClass="BE", probability="20%")
    results = [after(canary, uid=f"review-{number}")[0] for number in range(200)]
    ordinary = [result for result in results if resources_of(result)["requests"] == ORDINARY]
    assert 140 <= len(ordinary) <= 180
    assert all(after(canary, subject=result, uid=f"again-{i}")[0] == result for i, result in enumerate(ordinary[:30]))


@pytest.mark.parametrize(
    ("objects", "policy", "scheduler", "warning"),
    [
        ([profile(qosClass="BE")], "", "berthd", None),
        ([profile(qosClass="BE"), limit_range(min={"cpu": "1"})], POLICY, "berthd", "sets a minimum"),
        ([profile(qosClass="BE", priorityClassName="gone")], POLICY, "berthd", "there is no PriorityClass gone"),
        ([profile(qosClass="BE", patch={"spec": {"$retainKeys": []}})], POLICY, "berthd", "$retainKeys"),
        ([profile(qosClass="BE", schedulerName="volcano")], POLICY, "default-scheduler", "another scheduler"),
        ([profile(qosClass="BE", patch={"spec": {"new": 1}})], POLICY, "default-scheduler", "does not know spec.new"),
    ],
    ids=["batch is off", "a LimitRange", "no class", "a directive", "another scheduler", "an unknown field"],
)
def test_a_profile_is_applied_whole_or_not_at_all(objects, policy, scheduler, warning):
    result, warnings = after(*objects, policy=policy)
    assert result["metadata"]["labels"] == EXECUTOR["metadata"]["labels"]
    assert result["spec"] == EXECUTOR["spec"] | {"schedulerName": scheduler}
    assert warning in warnings[0] if warning else not warnings


def test_a_caller_that_may_not_read_is_told_no_profile_s_name():
    assert "hidden" not in str(after(profile("hidden", priorityClassName="hidden-too"), may_read=False))


def test_a_probability_that_is_no_percentage_is_refused():
    with pytest.raises(BadInput, match="not a percentage"):
        read_profile(b'{"metadata": {"name": "p"}, "spec": {"probability": "half"}}')


def test_patches_merge_as_kubectl_s_do():
    """tests/e2e/test_webhook.py compares more of them with kubectl."""
    target = {"env": [{"name": "A", "value": "1"}, {"name": "B"}], "args": ["x"], "tty": True}
    patch = {"env": [{"name": "C"}, {"name": "B", "$patch": "delete"}], "args": ["y"], "tty": None}
    assert strategic_merge(target, patch) == {"env": [{"name": "C"}, {"name": "A", "value": "1"}], "args": ["y"]}
