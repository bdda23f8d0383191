"""The chart's life with the real Helm on the real API server.

No kubelet runs the pods, so the tests start the replica's program with the files, flags and account that it would get.
"""

import base64
import ssl
from functools import partial

import pytest
import urllib3

from scripts.render_chart import CHART
from tests.support.helm import helm
from tests.support.objects import REPOSITORY, node, pod
from tests.support.process import free_port
from tests.support.waiting import eventually

NAMESPACE = "platform"
QUEUES = (
    "partitions: [{name: default, queues: [{name: root, queues: [{name: default, resources: {max: {vcore: 2}}}]}]}]"
)


@pytest.fixture
def release(cluster):
    """Return a function that runs Helm on a cluster that berthd's RBAC and one of its CRDs have been taken out of."""
    cluster.kubectl("delete", "-f", REPOSITORY / "config/rbac.yaml")
    cluster.remove_crd("movements.berthd.io")
    return partial(helm, "-n", NAMESPACE, kubeconfig=cluster.admin_kubeconfig)


def template_of(cluster):
    return cluster.get("deployments", f"{NAMESPACE}/berthd")["spec"]["template"]


def secret_of(cluster, name):
    return {
        key: base64.b64decode(value) for key, value in cluster.get("secrets", f"{NAMESPACE}/{name}")["data"].items()
    }


def start_replica(cluster, berthd):
    """Return the daemon, and the port of its TLS listener."""
    spec, root, port = template_of(cluster)["spec"], cluster.new_path("pod", "d"), free_port()
    volumes, (container,) = {volume["name"]: volume for volume in spec["volumes"]}, spec["containers"]
    for mount in container["volumeMounts"]:
        if secret := volumes[mount["name"]].get("secret"):
            (folder := root / mount["mountPath"].removeprefix("/")).mkdir(parents=True)
            for name, content in secret_of(cluster, secret["secretName"]).items():
                (folder / name).write_bytes(content)
    files = cluster.get("configmaps", f"{NAMESPACE}/{volumes['policy']['configMap']['name']}")["data"]
    policy = files.pop("berthd.toml")
    for in_the_pod, here in {
        'listen = "127.0.0.1:8713"': "",
        '":8714"': f'"127.0.0.1:{port}"',
        "/run/berthd": f"{root}/run/berthd",
        "in_cluster = true": "",
    }.items():
        assert in_the_pod in policy
        policy = policy.replace(in_the_pod, here)
    kubeconfig = cluster.kubeconfig(cluster.token_for(f"{NAMESPACE}/{spec['serviceAccountName']}"))
    return berthd(policy, *container["args"][3:], files=files, kubeconfig=kubeconfig, is_open=False), port


def get_over_tls(cluster, port, service, path, token):
    """Call as an agent or Prometheus does, under Python 3.13's strict rules for certificates."""
    context = ssl.create_default_context(cadata=cluster.get("configmaps", f"{NAMESPACE}/berthd-ca")["data"]["ca.crt"])
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    name = f"{service}.{NAMESPACE}.svc"
    with urllib3.HTTPSConnectionPool("127.0.0.1", port, ssl_context=context, server_hostname=name) as pool:
        return pool.request("GET", path, headers={"Authorization": f"Bearer {token}"}, retries=False)


def route_the_service_to(cluster, port):
    """There is no kube-proxy. The API server still checks the certificate against the Service's name."""
    spec = {"type": "ExternalName", "externalName": "localhost", "clusterIP": None, "clusterIPs": None}
    cluster.patch("services", f"{NAMESPACE}/berthd", {"spec": spec})
    patch = f'[{{"op": "replace", "path": "/webhooks/0/clientConfig/service/port", "value": {port}}}]'
    cluster.kubectl("patch", "mutatingwebhookconfiguration", "berthd", "--type=json", "-p", patch)


def scheduler_given_to(cluster, key):
    subject = pod(key, schedulerName="default-scheduler")
    path = cluster.path("pods", f"{subject['metadata']['namespace']}/")
    return cluster.call("POST", f"{path}?dryRun=All", subject)["spec"]["schedulerName"]


def test_install_as_a_dry_run_then_upgrade_with_a_policy_then_uninstall(cluster, berthd, release):
    cluster.create(node("n1"), pod("web"))
    assert "dry run" in release("install", "berthd", CHART, "--create-namespace")
    first_template, certificate = template_of(cluster), secret_of(cluster, "berthd-tls")
    daemon, port = start_replica(cluster, berthd)
    eventually(lambda: "would bind default/web to n1" in daemon.log, "a decision")
    reader = cluster.token_for(f"{NAMESPACE}/berthd-reader", audiences=["berthd"])
    status = get_over_tls(cluster, port, "berthd-replicas", "/v1/status", reader).json()
    assert status["dryRun"] and daemon.request("GET", "/v1/status")[0] == 401
    assert not cluster.get("clusterrolebindings", "berthd-write") and not cluster.node_of("web")
    daemon.stop()

    values = {"dryRun": False, "policy": {"queues": {"file": "queues.yaml"}}, "files": {"queues.yaml": QUEUES}}
    release("upgrade", "berthd", CHART, values=values | {"webhook": {"timeoutSeconds": 30}})
    assert template_of(cluster)["metadata"] != first_template["metadata"], "a new policy rolls the replicas"
    assert secret_of(cluster, "berthd-tls") == certificate
    daemon, port = start_replica(cluster, berthd)
    assert cluster.wait_bound("web") == "n1" and cluster.get("leases", f"{NAMESPACE}/berthd")
    cluster.create(pod("large", 4))
    cluster.wait_pending("large", "root.default")

    route_the_service_to(cluster, port)
    for namespace in ("default", NAMESPACE):
        cluster.patch("namespaces", namespace, {"metadata": {"labels": {"berthd.io/admission": "enabled"}}})
    eventually(lambda: scheduler_given_to(cluster, "default/p") == "berthd", "the webhook")
    assert scheduler_given_to(cluster, f"{NAMESPACE}/p") == "default-scheduler", "berthd cannot place itself"
    daemon.stop()
    assert scheduler_given_to(cluster, "default/p") == "default-scheduler"

    cluster.patch("namespaces", "default", {"metadata": {"labels": None}})
    cluster.patch("namespaces", NAMESPACE, {"metadata": {"labels": None}})
    release("uninstall", "berthd")
    kinds = "mutatingwebhookconfigurations,clusterroles,clusterrolebindings,deployments,daemonsets,secrets,services"
    assert "berthd" not in cluster.kubectl("get", kinds, "-A", "-o", "name")
    assert cluster.get("customresourcedefinitions", "movements.berthd.io"), "its objects are the user's"
    release("install", "other", CHART, "-n", "elsewhere", "--create-namespace", "--dry-run=server")


def test_prometheus_is_let_in_with_what_the_service_monitor_names(cluster, berthd, release):
    cluster.install_crds(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
            "spec": {
                "group": "monitoring.coreos.com",
                "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
                "scope": "Namespaced",
                "versions": [
                    {
                        "name": "v1",
                        "served": True,
                        "storage": True,
                        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
                    }
                ],
            },
        }
    )
    release("install", "berthd", CHART, "--create-namespace", "--set=monitoring.serviceMonitor=true")
    monitor = cluster.get(("monitoring.coreos.com/v1", "ServiceMonitor"), f"{NAMESPACE}/berthd")["spec"]
    selector = ",".join(f"{key}={value}" for key, value in monitor["selector"]["matchLabels"].items())
    assert [found["metadata"]["name"] for found in cluster.list("services", labelSelector=selector)] == ["berthd"]
    (endpoint,) = monitor["endpoints"]
    credentials = endpoint["authorization"]["credentials"]
    token = secret_of(cluster, credentials["name"])[credentials["key"]].decode()
    release("upgrade", "berthd", CHART, "--reuse-values")
    _, port = start_replica(cluster, berthd)
    scrape = partial(get_over_tls, cluster, port, endpoint["tlsConfig"]["serverName"].partition(".")[0], "/metrics")
    assert (scrape(token).status, scrape(token[::-1]).status) == (200, 401)
