"""Writes batch pods' limits to their cgroups, in a way that can be undone.

Before a file is written, the journal records what it held and what it is about to hold. So whenever the agent is
killed, a value in a file is either one of ours or somebody else's. Somebody else's becomes the value to return to.
"""

import fcntl
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from berthd.agent.cgroups import Cgroups, Knob, PodCgroup, Qos
from berthd.agent.files import Missing, failure, read
from berthd.agent.limits import batch_budget_milli, cpu_quota_micros, cpu_weight, divide_budget
from berthd.agent.sample import Interval
from berthd.model.batch.push import Amount, BatchPod, NodeOrders
from berthd.model.formats.errors import BadInput
from berthd.model.formats.wire import decode

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_CHECK_EVERY_SECONDS = 20.0
"""How often files that should already be right are read, in case another program has written them."""
_SYSTEMD_STEP_MILLI = 10
"""systemd stores a quota in whole percent of a CPU, so a finer one would change when it is reloaded."""


class _Setting(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    original: Amount
    ours: tuple[Amount, ...]
    """What the file holds; two values while a write may or may not have happened."""


_Journal = dict[str, dict[Knob, _Setting]]


class EnforcementResult(Struct):
    written: int = 0
    failures: list[str] = []


@contextmanager
def open_enforcer(state_directory: str) -> Iterator["Enforcer"]:
    """Lock the state directory, so that two agents, or an agent and an undo, never work against each other."""
    try:
        os.makedirs(state_directory, mode=0o700, exist_ok=True)
        lock = os.open(state_directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise failure(state_directory, error) from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"{state_directory}: another agent is enforcing limits; stop it first") from None
        yield Enforcer(journal_path(state_directory))
    finally:
        os.close(lock)


def journal_path(state_directory: str) -> str:
    return f"{state_directory}/limits.json"


class Enforcer:
    def __init__(self, path: str) -> None:
        self._path = path
        self._allowed_milli: dict[str, int] = {}
        self._check_at = float("-inf")
        self._set_here: dict[str, dict[Knob, int]] = {}
        """By uid, what this process has set. Any other value in a slice's file may be unknown to systemd."""
        try:
            self._journal = read(path, lambda content: decode(content, _Journal))
        except Missing:
            self._journal = {}
        self._inherited = frozenset(self._journal)

    def enforce(
        self, cgroups: Cgroups, pods: Mapping[str, PodCgroup], orders: NodeOrders, latest: Interval | None
    ) -> EnforcementResult:
        """Bring the cgroups in line with the orders. `pods` must be every pod on the node."""
        outcome = EnforcementResult()
        present = [pod for pod in orders.batch_pods if pod.uid in pods]
        # A Guaranteed pod has limits already, and may own its CPUs. No reply can make the agent slow one down.
        batch = [pod for pod in present if pods[pod.uid].qos is not Qos.GUARANTEED]
        if orders.suppress_cpu_percent is None:
            self._allowed_milli = {}
        elif latest and (budget_milli := batch_budget_milli(batch, orders, latest)) is not None:
            self._allowed_milli = divide_budget(batch, budget_milli, latest)
        wanted = {}
        for pod in batch:
            with _recording_failure(outcome, cgroups, pods[pod.uid]):
                wanted[pod.uid] = self._settings_for(pod, cgroups, pods[pod.uid])
        wanted |= {uid: {} for uid in self._journal.keys() - {pod.uid for pod in batch}}
        check_all = latest is None or latest.ended_at >= self._check_at
        if latest and check_all:
            self._check_at = latest.ended_at + _CHECK_EVERY_SECONDS
        self._converge(cgroups, pods, wanted, outcome, check_all)
        return outcome

    def limit_untouched(
        self, cgroups: Cgroups, pods: Mapping[str, PodCgroup], batch_pods: Iterable[BatchPod]
    ) -> EnforcementResult:
        """Limit those of the batch pods that no earlier agent has limited, as after a reboot, and change no other."""
        outcome, wanted = EnforcementResult(), {}
        for pod in batch_pods:
            if pod.uid in pods and pod.uid not in self._inherited and pods[pod.uid].qos is not Qos.GUARANTEED:
                with _recording_failure(outcome, cgroups, pods[pod.uid]):
                    wanted[pod.uid] = self._settings_for(pod, cgroups, pods[pod.uid])
        self._converge(cgroups, pods, wanted, outcome, check_all=False)
        return outcome

    def undo(self, cgroups: Cgroups, pods: Mapping[str, PodCgroup]) -> EnforcementResult:
        outcome = EnforcementResult()
        self._converge(cgroups, pods, {uid: {} for uid in self._journal}, outcome, check_all=True)
        return outcome

    def _settings_for(self, pod: BatchPod, cgroups: Cgroups, cgroup: PodCgroup) -> dict[Knob, int]:
        settings = {}
        if pod.cpu_request_milli and cgroup.qos is Qos.BEST_EFFORT:  # elsewhere it would take weight from services
            settings[Knob.CPU_WEIGHT] = cpu_weight(pod.cpu_request_milli, cgroups.unified)
        if bounds_milli := [bound for bound in (pod.cpu_limit_milli, self._allowed_milli.get(pod.uid)) if bound]:
            limit_milli = min(bounds_milli)
            if cgroups.is_unit(cgroup):
                limit_milli = max(limit_milli - limit_milli % _SYSTEMD_STEP_MILLI, _SYSTEMD_STEP_MILLI)
            settings[Knob.CPU_QUOTA] = cpu_quota_micros(limit_milli, cgroups.cpu_period_micros(cgroup))
        if pod.memory_limit_bytes:  # the kernel keeps whole pages, and we must know our value when we read it back
            settings[Knob.MEMORY_LIMIT] = max(1, pod.memory_limit_bytes // _PAGE_BYTES) * _PAGE_BYTES
        return settings

    def _converge(
        self,
        cgroups: Cgroups,
        pods: Mapping[str, PodCgroup],
        wanted: Mapping[str, Mapping[Knob, int]],
        outcome: EnforcementResult,
        check_all: bool,
    ) -> None:
        """For each pod in `wanted`, set the knobs that it names and return the others to what they were."""
        journal = {uid: dict(settings) for uid, settings in self._journal.items() if uid in pods}
        self._set_here = {uid: self._set_here.get(uid, {}) for uid in pods}
        writes = []
        for uid in sorted(wanted.keys() & pods.keys()):
            settings, set_here = journal.setdefault(uid, {}), self._set_here[uid]
            for knob in wanted[uid].keys() | settings.keys():
                if not check_all and knob in set_here and set_here[knob] == wanted[uid].get(knob):
                    continue
                with _recording_failure(outcome, cgroups, pods[uid]):
                    current = cgroups.get(pods[uid], knob)
                    known = settings.pop(knob, None)
                    original = known.original if known and current in known.ours else current
                    target = wanted[uid].get(knob, original)
                    if knob is not Knob.CPU_WEIGHT:
                        target = min(target, original)  # never loosen what the kubelet set
                    is_ours = known is not None or target != original
                    is_unsure = is_ours and cgroups.is_unit(pods[uid]) and set_here.get(knob) != target
                    if current != original or target != original or is_unsure:
                        settings[knob] = _Setting(original, (target,) if target == current else (current, target))
                    if target != current or is_unsure:
                        set_here.pop(knob, None)
                        writes.append((uid, knob, target))
                    else:
                        set_here[knob] = target
        try:
            self._save(journal)
            for uid, knob, target in writes:
                with _recording_failure(outcome, cgroups, pods[uid]):
                    cgroups.set(pods[uid], knob, target)
                    self._set_here[uid][knob] = target
                    outcome.written += 1
                    original = journal[uid].pop(knob).original
                    if target != original:
                        journal[uid][knob] = _Setting(original, (target,))
            self._save(journal)
        except OSError as error:
            outcome.failures.append(str(failure(self._path, error)))

    def _save(self, journal: _Journal) -> None:
        """Write the journal, with no fsync: the cgroups that it describes do not outlive the kernel either."""
        journal = {uid: dict(settings) for uid, settings in journal.items() if settings}
        if journal == self._journal:
            return
        if journal:
            with open(f"{self._path}.new", "wb") as file:
                file.write(msgspec.json.encode(journal))
            os.replace(f"{self._path}.new", self._path)
        else:
            Path(self._path).unlink(missing_ok=True)
        self._journal = journal


@contextmanager
def _recording_failure(outcome: EnforcementResult, cgroups: Cgroups, cgroup: PodCgroup) -> Iterator[None]:
    """Record a failure and go on with the other files. It is no failure if the pod has just ended."""
    try:
        yield
    except BadInput as error:
        if cgroups.exists(cgroup):
            outcome.failures.append(str(error))
