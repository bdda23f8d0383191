"""Routes."""

from berthd.actors.hub import Hub
from berthd.web.common import Route


def move_routes(hub: Hub) -> list[Route]:
    return []
