"""The Containerfile's image as Deployment and DaemonSet, with the shipped RBAC and the webhook. This runs last."""

import base64
import subprocess

import yaml

from tests.node import pods
from tests.node.guide import PATIENT_ELECTION, commands
from tests.node.machine import NODE, lab_directory, until
from tests.node.test_batch import MI, OVERREACH, peak_bytes_until_oom
from tests.support.objects import REPOSITORY
from tests.support.usage import BATCH_MEMORY
from tests.support.workloads import workload

# The lab has neither kube-proxy nor CoreDNS. These give pods the API server's Service, and the headless one.
API_SERVICE = """
iptables -t nat -A PREROUTING -d 10.77.2.1 -p tcp --dport 443 -j DNAT --to 10.77.0.1:6443
iptables -t nat -A POSTROUTING -s 10.77.1.0/24 -d 10.77.0.1 -m conntrack --ctstate DNAT -j MASQUERADE
"""
DNS = "systemd-run dnsmasq -k --no-resolv --local=/#/ --addn-hosts=/etc/lab-hosts --bind-interfaces -a 10.77.0.2"
PROFILE = '\n[[admission.profiles]]\nowner_kinds = ["Job"]\n'


def ready_pods(cluster, name):
    found = cluster.list("pods", "kube-system", labelSelector=f"app.kubernetes.io/name={name}")
    return [pod for pod in found if any(status["ready"] for status in pod["status"].get("containerStatuses", ()))]


def load_image(node):
    if "registry.example/berthd" not in node.run("ctr -n k8s.io images ls -q"):
        subprocess.run([REPOSITORY / "scripts/lab", "image"], check=True)
        with open(lab_directory() / "berthd.tar", "rb") as image:
            ssh = ["ssh", "-F", lab_directory() / "ssh_config", NODE]
            subprocess.run([*ssh, "ctr -n k8s.io images import -"], stdin=image, check=True)


def deploy(cluster, node):
    load_image(node)
    node.attempt("systemctl disable --now berthd berthd-agent")
    node.run(API_SERVICE)
    node.run("sed -i '/^- deploy.dry-run/d' config/kustomization.yaml")
    node.run(commands("install.md", "create secret tls"))
    node.run("cat >> config/deploy/berthd.toml", PATIENT_ELECTION + pods.BATCH_POLICY + PROFILE)
    # Two replicas that start at once under emulation take longer than the probes allow.
    node.run("sed -Ei 's/(failureThreshold:) [0-9]+/\\1 240/' config/deploy/daemon.yaml; kubectl apply -k config")
    until(lambda: len(ready_pods(cluster, "berthd")) == 2, "both replicas", 1200)
    name = "berthd-replicas.kube-system.svc.cluster.local"
    node.write("/etc/lab-hosts", "".join(f"{pod['status']['podIP']} {name}\n" for pod in ready_pods(cluster, "berthd")))
    node.run(DNS)


def install_webhook(cluster, node):
    webhook = yaml.safe_load((REPOSITORY / "config/webhook.yaml").read_text())
    service = {"namespace": "kube-system", "name": "berthd", "port": 8714, "path": "/v1/admission"}
    authority = base64.b64encode(node.run("cat tls.crt").encode()).decode()
    webhook["webhooks"][0] |= {"clientConfig": {"service": service, "caBundle": authority}, "timeoutSeconds": 30}
    cluster.create(webhook)
    cluster.patch("namespaces", "default", {"metadata": {"labels": {"berthd.io/admission": "enabled"}}})
    probe, dry_run = pods.service("probe", schedulerName="default-scheduler"), f"{cluster.path('pods', '')}?dryRun=All"
    until(lambda: cluster.call("POST", dry_run, probe)["spec"]["schedulerName"] == "berthd", "the webhook")


def test_a_plain_job_goes_through_the_webhook_onto_batch_capacity_and_is_held_to_its_limit(cluster, node, figure):
    deploy(cluster, node)
    install_webhook(cluster, node)
    until(lambda: BATCH_MEMORY in cluster.allocatable(), "batch capacity")

    sizes = {"c0": ("90Mi", OVERREACH), "c1": ("10Mi", pods.IDLE)}
    containers = [
        pods.container(name, {"limits": {"cpu": "500m", "memory": memory}}, work)
        for name, (memory, work) in sizes.items()
    ]
    template = pods.pod("", *containers, schedulerName="default-scheduler", hostNetwork=False)
    cluster.create(workload("Job", "report", 1, template))
    (name,) = until(cluster.pods, "the Job's pod")
    peak = peak_bytes_until_oom(node, cluster, name)
    job = cluster.get("pods", name)
    assert (job["spec"]["schedulerName"], job["status"]["qosClass"]) == ("berthd", "BestEffort")
    figure(f"a Job limited to 100Mi that asks for 300Mi at once peaked at {peak / MI:.1f}Mi")
    assert peak <= 100 * MI

    cluster.create(pods.guaranteed("pinned", 2))
    predicted = pods.prediction_of(cluster.wait_phase("pinned"))["cpusets"]["c0"]
    assert until(lambda: cluster.logs("pinned"), "its log").strip() == predicted

    node.run("systemctl daemon-reload; echo '- deploy/report-only' >> config/kustomization.yaml")
    assert node.limits_of(job) == ("100000 100000", str(100 * MI))
    node.run(commands("agent.md", "--undo --root /host"))
    node.run("systemctl daemon-reload")
    assert node.limits_of(job) == ("max 100000", "max")
