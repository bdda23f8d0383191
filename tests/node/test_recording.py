"""Records the real kubelet for the quick tests, and puts the fresh recording to the same checks as the stored one.

With BERTHD_RECORD=1 it replaces tests/data/kubelet/node.json.
"""

import json
import os

from tests.agent import test_recorded_node as checks
from tests.node import pods
from tests.node.machine import NODE, until
from tests.support.usage import BATCH_MEMORY

FILES = """
cd /
kubelet=proc/$(systemctl show kubelet --value -p MainPID)
pods=$(find sys/fs/cgroup/kubepods.slice -type d -name '*.slice')
grep -aH '' proc/{stat,meminfo} $kubelet/{comm,status,cgroup,cmdline} var/lib/kubelet/{config.yaml,*_manager_state} \\
  sys/fs/cgroup/cgroup.controllers \\
  sys/devices/system/cpu/{online,cpu?/topology/{thread_siblings_list,physical_package_id}} \\
  sys/devices/system/node/node?/{cpulist,distance} \\
  $(for pod in $pods; do echo $pod/{cpu.stat,cpu.max,cpu.weight,memory.current,memory.stat,memory.max}; done)
"""
POD_RESOURCES = r"""
printf '\0\0\0\0\0' | curl -sSf --http2-prior-knowledge --unix-socket /var/lib/kubelet/pod-resources/kubelet.sock \
  -H 'content-type: application/grpc' -H 'te: trailers' --data-binary @- \
  http://localhost/v1.PodResourcesLister/METHOD | base64 -w0
"""


def arrivals():
    def part(name, cpus, memory, work=pods.IDLE):
        return pods.container(name, {"limits": {"cpu": cpus, "memory": memory}}, work)

    init = [part("side", "1", "64Mi") | {"restartPolicy": "Always"}, part("init", "2", "300Mi", "true")]
    return [
        pods.guaranteed("plain", 2, "200Mi"),
        pods.pod("staged", part("c0", "1", "100Mi"), initContainers=init),
        pods.service("shared"),
        pods.batch("older", 200, "100Mi"),
        pods.batch("newer", 200, "100Mi"),
        pods.guaranteed("ended", 1, work="true"),
    ]


def outline(pod):
    metadata = {key: pod["metadata"][key] for key in ("name", "namespace", "uid", "creationTimestamp")}
    status = {key: pod["status"][key] for key in ("phase", "reason", "message", "startTime") if key in pod["status"]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod["spec"], "status": status}


def test_the_agent_and_the_simulated_kubelet_agree_with_the_real_one(cluster, node, tmp_path):
    node.set_policy(pods.BATCH_POLICY)
    admitted = []
    for made in arrivals():
        name = cluster.create(made)["metadata"]["name"]
        admitted.append(outline(cluster.wait_phase(name, "Succeeded" if name == "ended" else "Running")))
    until(
        lambda: admitted[-1]["metadata"]["uid"].replace("-", "_") not in node.run("ls /sys/fs/cgroup/kubepods.slice"),
        "its cgroup to go",
    )
    files = {}
    for line in node.run(FILES).split("\n"):
        path, _, text = line.partition(":")
        files[path] = files.get(path, "") + text + ("" if path.endswith("cmdline") else "\n")
    recording = {
        "files": files,
        "logDirectories": node.run("ls /var/log/pods").split(),
        "podResources": {
            call: node.run(POD_RESOURCES.replace("METHOD", call)) for call in ("List", "GetAllocatableResources")
        },
        "pods": admitted,
    }

    # With berthd stopped, the Node is given less than its batch pods hold, and the kubelet restarts.
    node.run("systemctl stop berthd")
    try:
        lowered = {BATCH_MEMORY: "150Mi"}
        cluster.patch("nodes", NODE, {"status": {"capacity": lowered, "allocatable": lowered}}, "status")
        node.restart_kubelet()
        until(lambda: cluster.get("pods", "newer")["status"]["phase"] != "Running", "the kubelet to kill a pod")
        after = {name: outline(pod)["status"] for name, pod in cluster.pods().items()}
        recording["restart"] = {"allocatable": cluster.allocatable(), "statuses": after}
    finally:
        node.run("systemctl start berthd")

    if os.environ.get("BERTHD_RECORD"):
        checks.RECORDING.write_text(json.dumps(recording, indent=1) + "\n")
    checks.test_the_agent_reports_what_the_pod_resources_api_does(recording, tmp_path)
    checks.test_the_simulated_kubelet_assigns_what_the_real_one_did(recording, tmp_path)
    checks.test_the_simulated_kubelet_restarts_as_the_real_one_did(recording)
