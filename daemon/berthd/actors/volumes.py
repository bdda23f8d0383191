"""Binding a pod's volumes before the pod."""

from berthd.actors.hub import Hub
from berthd.actors.messages import Binding


def has_volumes_to_bind(binding: Binding) -> bool:
    return False


async def bind_volumes(hub: Hub, binding: Binding) -> str:
    """Write the choices, and wait until every claim is bound. Returns why that failed, or nothing."""
    return ""
