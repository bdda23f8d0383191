"""The shipped webhook configuration, called by a real API server over TLS."""

import base64
import json
import subprocess

import pytest

from berthd.decide.webhook import NOT_BATCH
from berthd.decide.webhook.patches import strategic_merge
from berthd.model.pod_fields import known_fields
from berthd.model.pod_json import SpecJson
from tests.support.api import ApiError
from tests.support.control_plane import find_program, read_manifests
from tests.support.objects import REPOSITORY, node, pod
from tests.support.process import free_port
from tests.support.usage import BATCH_CPU, BATCH_MEMORY, batch_pod, node_metric
from tests.support.waiting import eventually
from tests.support.webhook import profile
from tests.support.workloads import limit_range, quota, running_pods, workload

POLICY = """
[[server.listeners]]
listen = "127.0.0.1:{port}"
rights = ["read"]
anonymous = ["read"]  # so that the API server is told names
cert_file = "{certificate}"
key_file = "{key}"

[batch]
enable = true

[[admission.profiles]]
owner_kinds = ["Job"]

[[admission.profiles]]
selector = {{ tier = "batch" }}
"""
DEFAULTS = {"default": {"cpu": "1", "memory": "512Mi"}, "max": {"cpu": "4", "memory": "4Gi"}}
NAMESPACES = ("plain", "ranged", "rationed", "floored")


def ordinary(name, cpu="500m", memory="256Mi", **options):
    return pod(name, cpu, memory, schedulerName="default-scheduler", **options)


def selected(name, *amounts, **options):
    return ordinary(name, *amounts, meta={"labels": {"tier": "batch"}}, **options)


def tried(cluster, subject):
    """The pod as the API server would store it."""
    return cluster.call("POST", cluster.path("pods", f"{subject['metadata']['namespace']}/") + "?dryRun=All", subject)


def requests_of(subject):
    return subject["spec"]["containers"][0]["resources"]["requests"]


def warnings_on_applying(cluster, subject):
    command = [find_program("kubectl"), "--kubeconfig", cluster.admin_kubeconfig, "create", "-f", "-"]
    command += ["--validate=false", "--cache-dir", cluster.directory / "kubectl"]
    return subprocess.run(command, input=json.dumps(subject), capture_output=True, text=True, check=True).stderr


def start_webhook(cluster, berthd):
    port = free_port()
    # The API server's certificate is for 127.0.0.1 too, so berthd can serve with it.
    daemon = berthd(POLICY.format(port=port, certificate=cluster.authority, key=cluster.authority.with_suffix(".key")))
    daemon.post("/v1/metrics", node_metric("n1"))
    (configuration,) = read_manifests(REPOSITORY / "config/webhook.yaml")
    client = configuration["webhooks"][0]["clientConfig"]
    client["url"] = client["url"].replace("8714", str(port))
    client["caBundle"] = base64.b64encode(cluster.authority.read_bytes()).decode()
    configuration["webhooks"][0]["timeoutSeconds"] = 30
    cluster.create(configuration)
    eventually(lambda: tried(cluster, ordinary("plain/p"))["spec"]["schedulerName"] == "berthd", "the webhook")
    return daemon


def test_ordinary_jobs_run_on_batch_capacity_until_berthd_is_taken_out(cluster, berthd, kubelet):
    cluster.start_controllers("job", "resourcequota")
    for name in NAMESPACES:
        cluster.create_namespace(name, {"berthd.io/admission": "enabled"})
    cluster.create(node("n1", cpu=16), limit_range(namespace="ranged", **DEFAULTS))
    cluster.create(quota({"requests.cpu": "8", "limits.memory": "8Gi"}, "rationed"))
    cluster.create(
        {
            "apiVersion": "node.k8s.io/v1",
            "kind": "RuntimeClass",
            "metadata": {"name": "vm"},
            "handler": "vm",
            "overhead": {"podFixed": {"cpu": "250m"}},
        }
    )
    daemon = start_webhook(cluster, berthd)

    warned = warnings_on_applying(cluster, limit_range(namespace="floored", min={"cpu": "100m"}))
    assert "will not be turned into batch pods: LimitRange limits sets a minimum for cpu" in warned
    eventually(lambda: NOT_BATCH in tried(cluster, selected("floored/p"))["metadata"].get("annotations", {}))
    eventually(lambda: cluster.get("resourcequotas", "rationed/quota")["status"], "the quota to be counted")
    jobs = {name: workload("Job", f"{name}/report", 1, ordinary("")) for name in NAMESPACES}
    warned = {name: warnings_on_applying(cluster, job) for name, job in jobs.items()}
    assert (warned["plain"], warned["ranged"]) == ("", "")
    assert "ResourceQuota quota does not limit the cpu and memory of batch pods" in warned["rationed"]
    assert "not turned into a batch pod" in warned["floored"]
    eventually(lambda: len(running_pods(cluster)) == 4, "every Job's pod to run")
    for name in NAMESPACES:
        (running,) = running_pods(cluster, name).values()
        assert running["spec"]["schedulerName"] == "berthd"
        asked = {resource: amount for resource, amount in requests_of(running).items() if amount != "0"}
        batch = ("BestEffort", {BATCH_CPU: "500", BATCH_MEMORY: "256Mi"})
        left_alone = ("Burstable", {"cpu": "500m", "memory": "256Mi"})
        assert (running["status"]["qosClass"], asked) == (left_alone if name == "floored" else batch)

    defaulted = tried(cluster, selected("ranged/p", None, None))
    assert requests_of(defaulted) == {BATCH_CPU: "1k", BATCH_MEMORY: "512Mi", "cpu": "0", "memory": "0"}
    assert tried(cluster, batch_pod("ranged/by-hand"))["status"]["qosClass"] == "BestEffort"
    assert BATCH_CPU in requests_of(tried(cluster, selected("plain/p", resources={"hugepages-2Mi": "4Mi"})))
    assert BATCH_CPU in requests_of(tried(cluster, selected("plain/p", runtimeClassName="vm")))
    with pytest.raises(ApiError, match="maximum cpu usage per Container is 4"):
        tried(cluster, selected("ranged/p", "6", guaranteed=True))
    opted_out = ordinary("plain/p", meta={"labels": {"berthd.io/admission": "disabled"}})
    for untouched in (selected("default/p"), opted_out):
        assert tried(cluster, untouched)["spec"]["schedulerName"] == "default-scheduler"

    # The uninstall in docs/workloads.md, with a batch pod that is still pending.
    cluster.create(workload("Job", "plain/large", 1, ordinary("", "12")))
    (waiting,) = eventually(lambda: cluster.list("pods", "plain", labelSelector="app=large"))
    cluster.wait_pending(f"plain/{waiting['metadata']['name']}", BATCH_CPU)
    daemon.stop()
    assert tried(cluster, selected("plain/p"))["spec"]["schedulerName"] == "default-scheduler", "it fails open"
    cluster.delete("mutatingwebhookconfigurations", "berthd")
    cluster.start_scheduler((REPOSITORY / "config/kube-scheduler-fallback.yaml").read_text())
    selectors = ("--selector=koordinator.sh/qosClass=BE", "--field-selector=spec.nodeName=")
    cluster.kubectl("delete", "pods", "--all-namespaces", "--wait=false", *selectors)
    eventually(lambda: len(running_pods(cluster)) == 5, "the large Job to run as an ordinary one")
    assert cluster.list("pods", fieldSelector="status.phase=Pending") == []


def test_a_colocation_profile_changes_pods_in_a_way_that_the_api_server_accepts(cluster, berthd):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "group": "config.koordinator.sh",
        "scope": "Cluster",
        "names": {"plural": "clustercolocationprofiles", "kind": "ClusterColocationProfile"},
        "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
    }
    crd = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": definition}
    cluster.install_crds(crd | {"metadata": {"name": "clustercolocationprofiles.config.koordinator.sh"}})
    cluster.create_namespace("plain", {"berthd.io/admission": "enabled"})
    never = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 5500, "preemptionPolicy": "Never"}
    spark = {"matchLabels": {"role": "executor"}}
    cluster.create(node("n1"), never | {"metadata": {"name": "koord-batch"}})
    cluster.create(profile(selector=spark, qosClass="BE", priorityClassName="koord-batch"))
    start_webhook(cluster, berthd)

    executor = tried(cluster, ordinary("plain/p", meta={"labels": {"role": "executor"}}))
    assert (executor["spec"]["priority"], executor["spec"]["preemptionPolicy"]) == (5500, "Never")
    assert requests_of(executor) == {BATCH_CPU: "500", BATCH_MEMORY: "256Mi"}
    claims = [{"name": "gpu", "resourceClaimName": "gpu"}]
    assert tried(cluster, ordinary("plain/p", resourceClaims=claims))["spec"]["schedulerName"] == "default-scheduler"


def test_the_webhook_knows_every_field_of_this_kubernetes_pod_spec(cluster):
    schemas = cluster.call("GET", "/openapi/v3/api/v1")["components"]["schemas"]

    def unknown(schema, part):
        while "properties" not in schema:
            schema = schema.get("items") or schema.get("allOf", [None])[0] or schemas[schema["$ref"].split("/")[-1]]
        known = known_fields(part)
        yield from schema["properties"].keys() - known
        for name in schema["properties"].keys() & known:
            yield from unknown(schema["properties"][name], known[name]) if known[name] else ()

    assert list(unknown(schemas["io.k8s.api.core.v1.PodSpec"], SpecJson)) == []


@pytest.mark.parametrize(
    "spec",
    [
        {"containers": [{"name": "sidecar", "image": "b"}]},
        {"containers": [{"name": "app", "env": [{"name": "B", "value": "3"}, {"name": "C", "value": "4"}]}]},
        {"containers": [{"name": "app", "env": [{"name": "A", "$patch": "delete"}], "args": ["y"]}]},
        {"tolerations": [{"key": "b"}], "nodeSelector": {"a": None, "b": "2"}},
        {"nodeSelector": {"$patch": "replace", "c": "3"}},
    ],
)
def test_a_profile_s_patch_merges_as_kubectl_merges_it(control_plane, spec):
    app = {"name": "app", "args": ["x"], "env": [{"name": "A", "value": "1"}, {"name": "B", "value": "2"}]}
    subject = pod("p", containers=[app], tolerations=[{"key": "a"}], nodeSelector={"a": "1"})
    command = [find_program("kubectl"), "patch", "--local", "-f", "-", "-o", "json", "-p", json.dumps({"spec": spec})]
    command += ["--kubeconfig", control_plane.admin_kubeconfig]
    merged = json.loads(subprocess.check_output(command, input=json.dumps(subject), text=True))
    assert strategic_merge(subject, {"spec": spec}) == merged
