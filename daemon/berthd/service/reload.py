"""Reads the policy and the files that it names again, and puts all of it in force or none."""

import logging
import os
import time
from collections.abc import Callable

import anyio.to_thread
from msgspec.structs import replace

from berthd.actors.hub import Hub
from berthd.actors.messages import POLICY, RELOADS, Reloads, StatusPart
from berthd.model.formats.errors import BadInput
from berthd.model.formats.times import format_time
from berthd.model.policy.cluster import ClusterSection, ElectionSection
from berthd.model.policy.load import load_policy
from berthd.model.policy.root import Policy
from berthd.model.policy.server import Listener, ServerSection

log = logging.getLogger(__name__)

RESTART_KEYS = {
    "server": (*Listener.__struct_fields__, "listeners"),
    "cluster": ClusterSection.__struct_fields__,
    "election": ElectionSection.__struct_fields__,
    "events": ("ring_capacity",),
}


def keep_restart_keys(old: Policy, new: Policy) -> tuple[Policy, tuple[str, ...]]:
    """Return the new policy with the old values of the keys that need a restart, and those of them that differ."""
    differing: list[str] = []
    for name, keys in RESTART_KEYS.items():
        before, after = getattr(old, name), getattr(new, name)
        kept = {key: getattr(before, key) for key in keys if getattr(before, key) != getattr(after, key)}
        differing += [f"{name}.{key}" for key in kept]
        new = replace(new, **{name: replace(after, **kept)})
    return new, tuple(differing)


def log_warnings(policy: Policy) -> None:
    for warning in policy.warnings:
        log.warning("policy: %s", warning)


def _read_again(path: str) -> Policy:
    # A pipe that has been read is empty, and an empty policy is a valid one.
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise BadInput(f"{path}: only a regular file can be read again")
    return load_policy(path or None)


class Reloader:
    """Owns the published policy."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._publish_policy, self._publish_reloads = hub.own(POLICY), hub.own(RELOADS)
        self._publish_status = hub.own_status("reload")
        self._publish(Reloads())

    async def reload(self, prepare: Callable[[ServerSection], Callable[[], None]]) -> None:
        """Reload the policy. `prepare` reads the server's credentials, and returns what puts them in force."""
        old, before = self._hub.policy, replace(self._hub.read(RELOADS), tried_at=format_time(time.time()))
        try:
            read = await anyio.to_thread.run_sync(_read_again, old.path, abandon_on_cancel=True)
            policy, needs_restart = keep_restart_keys(old, read)
            use_credentials = prepare(policy.server)
        except Exception as error:  # no file, however odd, is worth the daemon
            is_expected = isinstance(error, BadInput)
            cause = str(error) if is_expected else f"{type(error).__name__} while reading {old.path}"
            log.error("reload failed, so the last good policy stays: %s", cause, exc_info=not is_expected)
            self._publish(replace(before, failed=before.failed + 1, error=cause))
            return
        use_credentials()
        self._publish_policy(policy)
        self._publish(replace(before, succeeded=before.succeeded + 1, error=None, needs_restart=needs_restart))
        log.info("reloaded %s", policy.path or "the default policy")
        log_warnings(policy)
        for problem in self._hub.status("reload").problems:
            log.warning("%s", problem)

    def _publish(self, reloads: Reloads) -> None:
        problems = []
        if reloads.error:
            problems.append(f"the last reload failed, so the last good policy stays: {reloads.error}")
        if reloads.needs_restart:
            problems.append(f"these keys keep their old values until a restart: {', '.join(reloads.needs_restart)}")
        self._publish_reloads(reloads)
        self._publish_status(StatusPart(reloads, tuple(problems)))
