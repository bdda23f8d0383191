"""berthd as an extender of Volcano and of kube-scheduler."""

from berthd.actors.hub import Hub
from berthd.web.common import MEBIBYTE, Right, Route
from berthd.web.extender.kube import KubeExtender
from berthd.web.extender.volcano import VolcanoExtender

MAX_BODY_BYTES = 2048 * MEBIBYTE
"""For calls that carry every node: Volcano sends 5,000 nodes of 30 real pods in about 1 GiB."""
MAX_SMALL_BODY_BYTES = 256 * MEBIBYTE
"""For calls about one node, job or pod."""

_WITH_EVERY_NODE = ("onSessionOpen", "prioritize", "kube/filter", "kube/prioritize", "kube/preempt")


def extender_routes(hub: Hub) -> list[Route]:
    verbs = VolcanoExtender(hub).verbs() | KubeExtender(hub).verbs()
    return [
        Route(
            "POST",
            f"/{verb}",
            handler,
            Right.WRITE,
            MAX_BODY_BYTES if verb in _WITH_EVERY_NODE else MAX_SMALL_BODY_BYTES,
        )
        for verb, handler in verbs.items()
    ]
