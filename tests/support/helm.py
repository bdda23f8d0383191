"""Runs the real Helm on the chart."""

import json
import os
import subprocess

import pytest
import yaml

from scripts.render_chart import CHART, find_helm


def helm_program():
    missing = pytest.fail if os.environ.get("BERTHD_REQUIRE_CONTROL_PLANE") == "1" else pytest.skip
    return find_helm() or missing("this test needs helm; scripts/get-control-plane installs it")


def helm(*arguments, values=None, kubeconfig=os.devnull):
    """Return its output. A failure is an `AssertionError` with Helm's message."""
    command = [helm_program(), *map(str, arguments), *([] if values is None else ["--values=-"])]
    environment = os.environ | {"KUBECONFIG": str(kubeconfig)}
    if kubeconfig != os.devnull:
        environment["KUBECACHEDIR"] = str(kubeconfig.with_name("helm-cache"))
    done = subprocess.run(command, input=json.dumps(values), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def rendered(values, *flags, namespace="platform"):
    """Return the chart's objects by `Kind/name`."""
    text = helm("template", "berthd", CHART, "-n", namespace, "--kube-version=1.34.0", *flags, values=values)
    documents = filter(None, yaml.load_all(text, yaml.CSafeLoader))
    return {f"{document['kind']}/{document['metadata']['name']}": document for document in documents}
