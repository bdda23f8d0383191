"""Routes."""

from berthd.actors.hub import Hub
from berthd.web.common import Route


def extender_routes(hub: Hub) -> list[Route]:
    return []
