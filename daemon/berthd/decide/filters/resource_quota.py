"""Holds pods to the batch and Mid resources that their namespace's ResourceQuotas allow.

The API server counts only extended resources outside `kubernetes.io`, so it admits any amount of these.
"""

from collections import Counter, defaultdict
from functools import lru_cache
from typing import ClassVar

from berthd.decide.batch.agent_limits import pod_limit
from berthd.decide.filters.base import Filter
from berthd.decide.refusal import Refusal
from berthd.model.batch.colocation_node import RECLAIMED_RESOURCES, asks_for_batch
from berthd.model.formats.quantity import format_amount
from berthd.model.kinds import Change
from berthd.model.namespace_limits import QUOTAS, Quota
from berthd.model.pod import Pod
from berthd.model.shape import Shape
from berthd.state.session import Session
from berthd.state.store import Version
from berthd.state.table import Mask
from berthd.state.views import PodIndex

_RESOURCE_OF_KEY = {f"{side}{name}": name for side in ("", "requests.", "limits.") for name in RECLAIMED_RESOURCES}

_Scopes = tuple[tuple[str, str], ...]


class QuotaExceeded(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.POD_LEFT | Change.NAMESPACES
    quota: str
    key: str
    wanted: int
    used: int
    hard: int

    @property
    def condition_reason(self) -> str:
        return "ResourceQuotaExceeded"

    def summary(self) -> str:
        return f"exceeded ResourceQuota {self.quota}"

    def figures(self) -> str:
        amounts = (self.wanted, self.used, self.hard)
        wanted, used, hard = (format_amount(_RESOURCE_OF_KEY[self.key], amount) for amount in amounts)
        return f"{self.key}: requested {wanted}, used {used}, limited to {hard}"


def _quotas_by_namespace(quotas: Version[Quota]) -> dict[str, list[Quota]]:
    found = defaultdict(list)
    for quota in sorted(quotas.values(), key=lambda quota: quota.name):
        if not quota.hard.keys().isdisjoint(_RESOURCE_OF_KEY):
            found[quota.namespace].append(quota)
    return dict(found)


def _scopes_of(pod: Pod) -> _Scopes:
    shape = pod.shape
    scopes = {"BestEffort" if shape.qos == "BestEffort" else "NotBestEffort": ""}
    scopes["NotTerminating" if shape.active_deadline_seconds is None else "Terminating"] = ""
    if shape.priority_class:
        scopes["PriorityClass"] = shape.priority_class
    if any(term.namespace_selector is not None or term.namespaces != {pod.namespace} for term in shape.pod_terms):
        scopes["CrossNamespacePodAffinity"] = ""
    return tuple(scopes.items())


@lru_cache(maxsize=4096)
def _charges(shape: Shape) -> dict[str, int]:
    """Return what such a pod adds under each key that a quota may have. A missing limit counts as the request."""
    charges = {}
    for key, resource in _RESOURCE_OF_KEY.items():
        limit = pod_limit(shape, resource) if key.startswith("limits.") else None
        if amount := limit or shape.requests.get(resource, 0):
            charges[key] = amount
    return charges


class _QuotaUse(PodIndex):
    """What the pods on nodes are charged, by namespace and by the scopes that they are in."""

    def __init__(self) -> None:
        super().__init__()
        self.used: defaultdict[str, defaultdict[_Scopes, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))

    def count(self, pod: Pod, times: int) -> None:
        if asks_for_batch(pod) and not pod.reserved_for:
            used = self.used[pod.namespace][_scopes_of(pod)]
            for key, amount in _charges(pod.shape).items():
                used[key] += amount * times


class _WithinQuotas(Filter):
    def __init__(self, session: Session, pod: Pod, quotas: list[Quota]) -> None:
        self._session, self._pod, self._quotas = session, pod, quotas

    def mask(self) -> Mask:
        all_rows = self._session.table.all_rows
        return ~all_rows if self.check(0) else all_rows

    def check(self, row: int) -> Refusal | None:
        by_scopes = self._session.view(_QuotaUse, _QuotaUse).used[self._pod.namespace]
        for quota in self._quotas:
            in_scope = [used for scopes, used in by_scopes.items() if quota.scopes.matches(dict(scopes))]
            for key, wanted in _charges(self._pod.shape).items():
                if key in quota.hard and (used := sum(amounts[key] for amounts in in_scope)) + wanted > quota.hard[key]:
                    return QuotaExceeded(f"{quota.namespace}/{quota.name}", key, wanted, used, quota.hard[key])
        return None


def resource_quota_filter(session: Session, pod: Pod) -> Filter | None:
    if not asks_for_batch(pod):
        return None
    in_namespace = session.derived(QUOTAS, _quotas_by_namespace).get(pod.namespace, ())
    quotas = [quota for quota in in_namespace if quota.scopes.matches(dict(_scopes_of(pod)))]
    return _WithinQuotas(session, pod, quotas) if quotas else None
