"""`plan --add` with the kinds of job that people submit."""

import json

import pytest
from kubernetes_asyncio import client

from tests.support.commands import berthd
from tests.support.jobs import GROUPS, RAY, REPLICATED, TASKS, job, pytorch, spark, template
from tests.support.objects import node, pod


@pytest.fixture
def add(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def add(added, cluster=None, *options):
        (tmp_path / "cluster.json").write_text(json.dumps(cluster or [node("a", 64, "256Gi")]))
        (tmp_path / "job.json").write_text(json.dumps(added))
        return berthd("plan", "cluster.json", "--add", "job.json", *options)

    return add


KUBEFLOW = {"TFJob": "tf", "MPIJob": "mpi", "XGBoostJob": "xgb", "PaddleJob": "paddle", "JAXJob": "jax", "MXJob": "mx"}


@pytest.mark.parametrize(
    ("added", "pods"),
    [
        (job("batch.volcano.sh/v1alpha1", "Job", {"tasks": TASKS}), "ps-1 w-1 w-2"),
        (pytorch(2), "master-1 worker-1 worker-2"),
        *(
            (
                job("kubeflow.org/v1", kind, {f"{prefix}ReplicaSpecs": {"Worker": TASKS[1] | {"name": None}}}),
                "worker-1 worker-2",
            )
            for kind, prefix in KUBEFLOW.items()
        ),
        (job("jobset.x-k8s.io/v1alpha2", "JobSet", {"replicatedJobs": REPLICATED}), "w-1 w-2 w-3 w-4"),
        (job("ray.io/v1", "RayCluster", RAY), "cpu-1 head-1 tpu-1 tpu-2"),
        (job("ray.io/v1", "RayJob", {"rayClusterSpec": RAY}), "cpu-1 head-1 tpu-1 tpu-2"),
        (job("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", GROUPS), "leader-1 leader-2 worker-1 worker-2"),
        (spark(instances=2), "driver-1 executor-1 executor-2"),
        (spark(conf={"spark.executor.instances": "2"}), "driver-1 executor-1 executor-2"),
    ],
    ids=lambda value: value["kind"] if isinstance(value, dict) else "",
)
def test_each_kind_stands_for_its_pods(add, added, pods):
    ran = add(added, None, "-o", "json")
    assert sorted(entry["pod"].removeprefix("default/j-new-") for entry in ran.json["placements"]) == pods.split()
    assert ([verdict["outcome"] for verdict in ran.json["workloads"]], ran.err) == (["now"], "")


@pytest.mark.parametrize(
    ("added", "executor_mebibytes"),
    [
        pytest.param(spark(), 1024 + 384, id="the defaults"),
        pytest.param(spark(memory="10g"), 10240 + 1024, id="a tenth on top"),
        pytest.param(spark("Python", memory="10g"), 10240 + 4096, id="four tenths for Python"),
        pytest.param(spark(memory="2G", memoryOverhead="100"), 2048 + 100, id="a given overhead"),
        pytest.param(
            spark(conf={"spark.memory.offHeap.enabled": "true", "spark.memory.offHeap.size": "1g"}), 2432, id="off heap"
        ),
    ],
)
def test_sparks_pods_request_their_heap_and_its_overhead(add, added, executor_mebibytes):
    total = 512 + 384 + executor_mebibytes
    assert "would run now" in add(added, [node("a", 8, f"{total}Mi")]).out
    assert "would never run" in add(added, [node("a", 8, f"{total - 1}Mi")]).out


URGENT = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 9}
BUSY = [node("a"), node("b"), URGENT, pod("old", 6, on="b")]


@pytest.mark.parametrize(
    ("added", "placed", "answer"),
    [
        (pytorch(1, 4), 2, "(2 pods) would run now."),
        (pytorch(3, 4, minAvailable=2), 2, "(4 pods) would run now, with 2 of its pods."),
        (pytorch(3, 4, priorityClass="urgent"), 0, "(4 pods) would run after evicting default/old."),
        (pytorch(3, 4), 0, "(4 pods) would wait for other pods: "),
        (pytorch(4, 4, priorityClass="urgent"), 0, "(5 pods) would never run in full, not even on an empty cluster: "),
    ],
)
def test_the_answer_is_for_the_job_as_a_whole(add, added, placed, answer):
    assert add(added, BUSY).out.startswith(f"PyTorchJob default/j {answer}")
    assert len(add(added, BUSY, "-o", "json").json["placements"]) == placed


def test_evictions_are_named_though_the_queue_would_first_wait(add, tmp_path):
    queues = [{"name": "default"}, {"name": "ml", "resources": {"guaranteed": {"vcore": "8"}}}]
    partition = {"placementrules": [{"name": "provided"}], "queues": [{"name": "root", "queues": queues}]}
    (tmp_path / "queues.yaml").write_text(json.dumps({"partitions": [partition]}))
    (tmp_path / "berthd.toml").write_text('[queues]\nfile = "queues.yaml"')
    ran = add(pytorch(1, 4, queue="ml"), [node("a"), pod("borrower", 8, on="a")], "--config", "berthd.toml")
    assert ran.out.startswith("PyTorchJob default/j (2 pods) would run after evicting default/borrower.")


def test_generate_name_gives_each_object_a_name_of_its_own(add):
    one = job("batch/v1", "Job", {"template": template()}, generateName="j-")
    loose = pod("") | {"metadata": {"generateName": "p-"}}
    names = [entry["pod"] for entry in add([one, one, loose], None, "-o", "json").json["placements"]]
    assert sorted(name[:10] for name in set(names)) == ["default/j-", "default/j-", "default/p-"]


@pytest.mark.parametrize(
    ("spec", "warning"),
    [
        ({"replica": 3, "template": template()}, "'spec.replica' is ignored; did you mean replicas?"),
        ({"tolerations": [], "template": template()}, "'spec.tolerations' is ignored; it belongs under the pod's spec"),
        ({"template": template(nodeSelecter={})}, "'spec.template.spec.nodeSelecter' is ignored; did you mean nodeS"),
    ],
)
def test_a_mistake_in_a_workload_is_named(add, spec, warning):
    assert f"job.json: Deployment default/j: {warning}" in add(job("apps/v1", "Deployment", spec)).err


@pytest.mark.parametrize(
    ("added", "message"),
    [
        (job("kubeflow.org/v1", "PyTorchJob", {}), "PyTorchJob j: it needs spec.pytorchReplicaSpecs"),
        (job("batch.volcano.sh/v1alpha1", "Job", {"tasks": [{}]}), "it needs spec.tasks.0.template.spec.containers"),
        (pytorch("2"), "replicas: '2' is not a count"),
        (spark(memory="4Gi"), "'4Gi' is not a size that Spark takes"),
        (job("trainer.kubeflow.org/v1alpha1", "TrainJob", {}), "nothing in it bears on a plan; give a Pod, a Node or"),
    ],
)
def test_a_job_that_cannot_be_read_is_refused(add, added, message):
    assert message in add(added).refusal


def test_an_empty_file_is_refused_unless_it_is_one_of_a_folder(tmp_path):
    (tmp_path / "failed.yaml").write_text("\n")
    assert "failed.yaml is empty; did the command" in berthd("plan", tmp_path / "failed.yaml").refusal
    assert berthd("plan", tmp_path).code == 0


@pytest.mark.parametrize(
    ("api_version", "kind"), [("apps/v1", "Deployment"), ("apps/v1", "StatefulSet"), ("batch/v1", "Job")]
)
def test_no_real_field_of_a_workload_is_taken_for_a_mistake(add, api_version, kind):
    spec = dict.fromkeys(getattr(client, f"V1{kind}Spec").attribute_map.values(), 1) | {"selector": {}}
    assert add(job(api_version, kind, spec | {"template": template()}))[::2] == (0, "")


def test_a_quota_on_a_misspelt_resource_is_named(add, tmp_path):
    root = {"name": "root", "queues": [{"name": "ml", "resources": {"max": {"nvidia.com/gpus": "2"}}}]}
    (tmp_path / "queues.yaml").write_text(json.dumps({"partitions": [{"queues": [root]}]}))
    (tmp_path / "berthd.toml").write_text('[queues]\nfile = "queues.yaml"')
    ran = add(pytorch(1), [node("a", resources={"nvidia.com/gpu": "8"})], "--config", "berthd.toml")
    assert "'nvidia.com/gpus', which no node offers; did you mean nvidia.com/gpu?" in ran.err
