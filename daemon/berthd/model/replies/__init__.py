"""The replies of the read API. `explain` builds them, the routes encode them, and the commands render them.

They import nothing heavy, so that a command which only asks a daemon loads neither numpy nor the planners.
"""

from msgspec import Struct


class Answer(Struct, frozen=True, rename="camel"):
    """Amounts are in berthd's units: millicores for `cpu`, bytes or devices for the rest. Times are RFC 3339."""
