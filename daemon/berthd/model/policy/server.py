"""The `[server]` section."""

from typing import Annotated

from berthd.model.policy.base import Section, doc


class ServerSection(Section, frozen=True):
    """Where berthd listens, and who may call it."""

    listen: Annotated[str, doc("The address and port to listen on.")] = "127.0.0.1:8713"
