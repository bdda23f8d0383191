"""Real schedulers that call an extender, configured as config/ ships them."""

import os
import re

import yaml

from tests.support.objects import REPOSITORY
from tests.support.process import Process, free_port

VC_SCHEDULER = os.environ.get("VC_SCHEDULER")
"""The path of Volcano's scheduler, which no package registry offers."""


def shipped(name, url):
    """The configuration, for an extender that speaks plain HTTP at `url`."""
    config = yaml.safe_load(re.sub(r"https?://127.0.0.1:\d+", url, (REPOSITORY / "config" / name).read_text()))
    for extender in config.get("extenders", ()):
        del extender["enableHTTPS"], extender["tlsConfig"]
    return config


def start_volcano(cluster, config, *flags):
    for crd in (
        "podgroups.scheduling.volcano.sh",
        "queues.scheduling.volcano.sh",
        "numatopologies.nodeinfo.volcano.sh",
    ):
        cluster.require_crd(crd)
    path = cluster.new_path("volcano", "yaml")
    path.write_text(yaml.safe_dump(config))
    command = [
        VC_SCHEDULER,
        f"--kubeconfig={cluster.admin_kubeconfig}",
        f"--scheduler-conf={path}",
        f"--listen-address=127.0.0.1:{free_port()}",
        f"--healthz-address=127.0.0.1:{free_port()}",
        "--leader-elect=false",
        *flags,
    ]
    process = Process(command, path.with_suffix(".log"))
    cluster.processes.append(process)
    return process


def volcano_job(name, pods):
    """The pods as one PodGroup of Volcano's, of which any number may run."""
    for each in pods:
        each["spec"]["schedulerName"] = "volcano"
        each["metadata"].pop("uid", None)
        each["metadata"].setdefault("annotations", {})["scheduling.k8s.io/group-name"] = name
    group = {"metadata": {"name": name, "namespace": "default"}, "spec": {"minMember": 1, "queue": "default"}}
    return [{"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup", **group}, *pods]
