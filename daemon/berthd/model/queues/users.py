"""Who submitted a pod, and YuniKorn's access lists and per-user limits."""

from functools import lru_cache

from msgspec import Struct

from berthd.model.annotations import pod_annotation
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import Resources
from berthd.model.formats.wire import decode

EVERYONE = "*"
USER_INFO = pod_annotation("yunikorn.apache.org/user.info")
USER_NAME = "yunikorn.apache.org/username"

_ANONYMOUS = "nobody"
_NAMESPACE_GROUP = "system:serviceaccounts:"


class Submitter(Struct, frozen=True):
    user: str = ""
    groups: tuple[str, ...] = ()


@lru_cache(maxsize=4096)
def claimed_user(namespace: str, user_info: str, user_name: str) -> Submitter:
    """Return the user that a pod's `user.info` annotation, or else its `username` label, names.

    Every pod is also in the group of its namespace's service accounts, and no pod can claim that of another.
    """
    try:
        claimed = decode(user_info, Submitter) if user_info else Submitter()
    except BadInput:
        claimed = Submitter()
    groups = [group for group in claimed.groups if claimed.user and not group.startswith(_NAMESPACE_GROUP)]
    return Submitter(claimed.user or user_name or _ANONYMOUS, (*groups, _NAMESPACE_GROUP + namespace))


def is_namespace_group(group: str) -> bool:
    return group.startswith(_NAMESPACE_GROUP)


class AccessList(Struct, frozen=True):
    """The users and groups that may submit to a queue and to every queue below it."""

    users: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()

    def admits(self, user: Submitter) -> bool:
        if EVERYONE in self.users or EVERYONE in self.groups:
            return True
        return user.user in self.users or not self.groups.isdisjoint(user.groups)


class UserLimit(Struct, frozen=True):
    """One entry of a queue's `limits`. It applies to each of its users and each of its groups separately."""

    users: tuple[str, ...]
    groups: tuple[str, ...]
    maximum: Resources
    max_applications: int
    """0 is unlimited."""
