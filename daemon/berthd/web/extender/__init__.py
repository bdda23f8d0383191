"""Serves the extender verbs of Volcano and of kube-scheduler."""

from typing import Any

from berthd.actors.hub import Hub
from berthd.web.common import MEBIBYTE, Right, Route
from berthd.web.extender.kube import KubeExtender
from berthd.web.extender.volcano import VolcanoExtender

MAX_BODY_BYTES = 2048 * MEBIBYTE
"""The limit for calls that carry every node: Volcano sends 5,000 nodes of 30 real pods in about 1 GiB."""
MAX_SMALL_BODY_BYTES = 256 * MEBIBYTE
"""The limit for calls about one node, job or pod."""

_WITH_EVERY_NODE = ("onSessionOpen", "prioritize", "kube/filter", "kube/prioritize", "kube/preempt")


def _limit(verb: str) -> int:
    return MAX_BODY_BYTES if verb in _WITH_EVERY_NODE else MAX_SMALL_BODY_BYTES


def extender_routes(hub: Hub) -> list[Route]:
    extenders = {"Volcano": VolcanoExtender(hub).verbs(), "kube-scheduler": KubeExtender(hub).verbs()}
    return [
        Route(
            "POST",
            f"/{verb}",
            handler,
            Right.WRITE,
            f"A verb of {caller}'s extender.",
            Any,
            max_body_bytes=_limit(verb),
        )
        for caller, verbs in extenders.items()
        for verb, handler in verbs.items()
    ]
