"""A pod keeps the annotations that features declare, and no others."""

import json
import subprocess
import sys

from berthd.model.annotations import pod_annotation
from berthd.model.pod import read_pod
from tests.support.objects import pod


def annotated(annotations):
    return read_pod(json.dumps(pod("p", meta={"annotations": annotations})).encode())


def test_a_declared_annotation_is_kept_whatever_its_prefix():
    rack = pod_annotation("example.com/rack")
    assert annotated({rack: "r1", "example.com/other": "x"}).annotations == {rack: "r1"}


def test_replicas_that_differ_in_undeclared_annotations_share_the_rest():
    first, second = (annotated({"volcano.sh/task-index": index}) for index in "01")
    assert first.annotations is second.annotations


def test_the_daemon_has_imported_every_declaration_before_it_reads_a_pod():
    program = """
import importlib, pkgutil, berthd.service.process
from berthd.model.annotations import _declared
before = set(_declared)
for module in pkgutil.walk_packages(berthd.__path__, "berthd."):
    if not module.name.startswith(("berthd.cli", "berthd.__main__")):
        importlib.import_module(module.name)
print(*_declared - before)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "\n"
