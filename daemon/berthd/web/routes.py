"""Every route of the daemon."""

from berthd.web.admission import admission_routes
from berthd.web.api import api_routes
from berthd.web.common import RouteMaker
from berthd.web.events import event_routes
from berthd.web.extender import extender_routes
from berthd.web.health import health_routes
from berthd.web.ingest import ingest_routes
from berthd.web.moves import move_routes
from berthd.web.objects import object_routes

ROUTE_MAKERS: tuple[RouteMaker, ...] = (
    health_routes,
    object_routes,
    ingest_routes,
    api_routes,
    event_routes,
    extender_routes,
    move_routes,
    admission_routes,
)
