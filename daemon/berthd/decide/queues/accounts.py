"""Limits within a queue: on one user or group, on non-preemptible pods, and on running applications."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

from berthd.decide.queues.membership import Membership, QueueIndex, queue_index
from berthd.decide.refusal import Refusal
from berthd.model.formats.errors import quoted
from berthd.model.formats.quantity import Resources, format_amount
from berthd.model.groups import group_named_by
from berthd.model.kinds import Change
from berthd.model.pod import Pod
from berthd.model.queues.elastic_quotas import PREEMPTIBLE_LABEL
from berthd.model.queues.tree import Queue, application_named_by
from berthd.model.queues.users import EVERYONE, USER_INFO, USER_NAME, Submitter, claimed_user
from berthd.state.session import Session


class QueueAccount(NamedTuple):
    queue: str
    holder: str
    """Whose pods it counts, in words; empty for all of the queue's."""


class AccountLimit(NamedTuple):
    account: QueueAccount
    maximum: Resources
    max_applications: int = 0


class OverAccountLimit(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.POD_LEFT | Change.GROUPS
    account: QueueAccount
    resource: str
    """Empty for the number of applications."""
    wanted: int
    used: int
    limit: int

    @property
    def condition_reason(self) -> str:
        return "QueueFull"

    def summary(self) -> str:
        what, (queue, holder) = self.resource or "running applications", self.account
        return f"queue {queue} would exceed its limit of {what}" + (f" for {holder}" if holder else "")

    def figures(self) -> str:
        wanted, used, limit = (format_amount(self.resource, amount) for amount in (self.wanted, self.used, self.limit))
        return f"asks {wanted}: {used} of {limit} used"


def job_of(pod: Pod) -> str:
    """Return the unit that `maxapplications` counts: the pod's application, else its PodGroup, else its namespace."""
    if named := application_named_by(pod):
        return f"{pod.namespace}/{named}"
    group = group_named_by(pod)
    return group[1] if group else pod.namespace


def _limits_on(leaf: Queue, pod: Pod) -> Iterator[AccountLimit]:
    if leaf.settings.bounds_non_preemptible and pod.labels.get(PREEMPTIBLE_LABEL) == "false":
        yield AccountLimit(QueueAccount(leaf.path, "non-preemptible pods"), leaf.settings.guaranteed)
    user = claimed_user(pod.namespace, pod.annotations.get(USER_INFO, ""), pod.labels.get(USER_NAME, ""))
    group = _charged_group(leaf, user)
    for queue in leaf.lineage:
        entries = queue.settings.user_limits
        if queue.settings.max_applications:
            yield AccountLimit(QueueAccount(queue.path, ""), {}, queue.settings.max_applications)
        if own := next((entry for name in (user.user, EVERYONE) for entry in entries if name in entry.users), None):
            yield AccountLimit(QueueAccount(queue.path, f"user {quoted(user.user)}"), own.maximum, own.max_applications)
        if shared := next((entry for entry in entries if group in entry.groups), None):
            yield AccountLimit(
                QueueAccount(queue.path, f"group {quoted(group)}"), shared.maximum, shared.max_applications
            )


def _charged_group(leaf: Queue, user: Submitter) -> str | None:
    """A pod counts towards one group: the first that has a limit, from the leaf up. `*` is one pool for the rest."""
    for queue in leaf.lineage:
        limited = [group for entry in queue.settings.user_limits for group in entry.groups]
        if match := next((group for group in limited if group in user.groups), None):
            return match
        if EVERYONE in limited:
            return EVERYONE
    return None


class _Totals:
    def __init__(self) -> None:
        self.amounts: Counter[tuple[QueueAccount, str]] = Counter()
        self.jobs: defaultdict[QueueAccount, Counter[str]] = defaultdict(Counter)
        """By account, the number of pods of each job."""

    def add(self, account: QueueAccount, pod: Pod, times: int) -> None:
        for resource, amount in pod.shape.requests.items():
            self.amounts[account, resource] += times * amount
            if not self.amounts[account, resource]:
                del self.amounts[account, resource]
        jobs, job = self.jobs[account], job_of(pod)
        jobs[job] += times
        if not jobs[job]:
            del jobs[job]
        if not jobs:
            del self.jobs[account]

    def add_to_limited(self, members: Membership, pod: Pod, times: int) -> None:
        leaf = members.of(pod)
        for limit in _limits_on(leaf, pod) if leaf and leaf.has_account_limits else ():
            self.add(limit.account, pod, times)


class _Accounts(QueueIndex):
    def __init__(self, members: Membership) -> None:
        super().__init__(members)
        self.totals = _Totals()

    def count_in(self, members: Membership, pod: Pod, times: int) -> None:
        self.totals.add_to_limited(members, pod, times)
        if (leaf := members.of(pod)) and leaf.sorts_fairly:
            self.totals.add(QueueAccount(leaf.path, job_of(pod)), pod, times)


def account_refusal(session: Session, arriving: Sequence[Pod], departing: Sequence[Pod]) -> OverAccountLimit | None:
    """Return the first limit that the arriving pods would exceed, once the departing ones have gone."""
    index = queue_index(session, _Accounts)
    used, asked, freed = index.totals, _Totals(), _Totals()
    limits: dict[QueueAccount, AccountLimit] = {}
    for pod in arriving:
        asked.add_to_limited(index.members, pod, 1)
        if (leaf := index.members.of(pod)) and leaf.has_account_limits:
            limits |= {limit.account: limit for limit in _limits_on(leaf, pod)}
    for pod in departing:
        freed.add_to_limited(index.members, pod, 1)
    for account, maximum, max_applications in limits.values():
        for resource, most in maximum.items():
            key = account, resource
            wanted, in_use = asked.amounts[key], used.amounts[key] - freed.amounts[key]
            if wanted and in_use + wanted > most:
                return OverAccountLimit(account, resource, wanted, in_use, most)
        running = used.jobs.get(account, Counter[str]())
        starting = sum(1 for job in asked.jobs[account] if job not in running)
        if max_applications and starting and len(running) + starting > max_applications:
            return OverAccountLimit(account, "", starting, len(running), max_applications)
    return None


def job_use(session: Session, leaf: Queue, job: str, total: Resources) -> float:
    """Return the largest part of the cluster that a job uses, in a leaf that sorts fairly."""
    amounts, account = queue_index(session, _Accounts).totals.amounts, QueueAccount(leaf.path, job)
    return max((amounts[account, resource] / amount for resource, amount in total.items() if amount), default=0.0)
