"""Checking a plan's group again on the newest state. Planners work on older snapshots; this is what makes that safe."""

from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.eviction.budgets import Disruptions
from berthd.decide.fit import EXTENDER_FILTERS, FILTERS, fit_for
from berthd.decide.gangs.quota import broken_gang, incomplete_gang
from berthd.decide.placeholders import placeholder_for, take_over_reservation
from berthd.decide.queues.quota import guarantee_refusal, quota_refusal
from berthd.decide.refusal import Refusal
from berthd.decide.steps import Bind, Evict, Preempted, Release, Reserve, Transaction
from berthd.model.pod import Pod, read_pod
from berthd.state.session import Session
from berthd.state.snapshot import Hold

_EVICTION_HOLD_SECONDS = 300.0
"""An eviction that never shows in the facts, as in a dry run, stops counting after this long."""


class Outdated(Refusal, frozen=True):
    """The plan speaks of something that is no longer so."""

    what: str

    def summary(self) -> str:
        return self.what


class Granted(Struct, frozen=True, gc=False):
    holds: tuple[Hold, ...]
    """One for each step that is not a `Release`, in the steps' order."""


def grant(session: Session, group: Transaction) -> Granted | Refusal:
    """Apply the whole group to the session, or leave the session as it was and say why."""
    if refusal := queue_refusal(session, group):
        return refusal
    mark = session.mark()
    holds: list[Hold] = []
    for step in group:
        match step:
            case Bind():
                verdict = _bind(session, step)
            case Evict():
                verdict = _evict(session, step)
            case Reserve():
                verdict = _reserve(session, step, [hold.pod for hold in holds if hold.pod.evicting])
            case Release():
                _release(session, step.hold_id)
                continue
        if isinstance(verdict, Refusal):
            session.undo(mark)
            return verdict
        holds.append(verdict)
    _promised(session).update((hold.pod.uid, hold.pod) for hold in holds)
    return Granted(tuple(holds))


def _promised(session: Session) -> dict[str, Pod]:
    """By uid, the pods of the groups granted in this session, which its snapshot does not show."""
    promised: dict[str, Pod] = session.scratch.setdefault("promised", {})
    return promised


def _held(session: Session, uid: str) -> Pod | None:
    hold = session.snapshot.holds.get(uid)
    pod = _promised(session).get(uid) or (hold.pod if hold else None)
    return (session.charged(pod) or pod) if pod else None


def _release(session: Session, hold_id: str) -> None:
    if (held := _held(session, hold_id)) and held.reserved_for:
        session.remove(held)


def _bind(session: Session, step: Bind) -> Hold | Refusal:
    pod, row, held = (
        session.snapshot.unplaced.get(step.uid),
        session.table.rows.get(step.node),
        _held(session, step.uid),
    )
    if pod is None or (held and held.binding):
        return Outdated(f"pod {step.pod} is no longer pending")
    if row is None:
        return Outdated(f"node {step.node} is gone")
    used = take_over_reservation(session, pod, step.node)
    if held:
        session.remove(held)
    fit = fit_for(session, pod, EXTENDER_FILTERS if step.for_extender else FILTERS)
    if refusal := fit.check(row):
        return refusal
    placed = pod.placed_on(step.node, fit.annotations(row))
    session.add(placed)
    return Hold(placed, uses=session.snapshot.holds.get(used.uid) if used else None)


def _evict(session: Session, step: Evict) -> Hold | Refusal:
    observed = session.snapshot.pod(step.pod, step.uid)
    pod = session.charged(observed) if observed else None
    if pod is None or pod.leaving:
        return Outdated(f"pod {step.pod} is gone or already leaving")
    if refusal := Disruptions(session).refusal(pod):
        return refusal
    evicting = pod.marked_evicting()
    session.add(evicting)
    return Hold(evicting, session.now + _EVICTION_HOLD_SECONDS)


def _reserve(session: Session, step: Reserve, victims: list[Pod]) -> Hold | Refusal:
    pod = session.snapshot.pod(step.pod, step.uid) or (read_pod(step.manifest) if step.manifest else None)
    row, held = session.table.rows.get(step.node), _held(session, step.hold_id)
    if pod is None or (held and held.binding) or (not step.for_owner and (pod.node or pod.finished)):
        return Outdated(f"pod {step.pod} is gone or no longer pending")
    if row is None:
        return Outdated(f"node {step.node} is gone")
    if step.for_owner and pod.owner is None:
        return Outdated(f"pod {step.pod} has no owner to replace it")
    _release(session, step.hold_id)
    with session.trial():
        for gone in [pod, *victims, *(each for each in session.states[row].pods.values() if each.leaving)]:
            session.remove(gone)
        placeholder = placeholder_for(pod, step.hold_id, pod.owner.uid if step.for_owner and pod.owner else pod.uid)
        fit = fit_for(session, placeholder, EXTENDER_FILTERS if step.for_extender else FILTERS)
        if refusal := fit.check(row):
            return refusal
        placeholder = replace(placeholder.placed_on(step.node, fit.annotations(row)), binding=False)
    session.add(placeholder)
    return Hold(placeholder, step.expires_at)


def queue_refusal(session: Session, group: Transaction) -> Refusal | None:
    """Why queues or gangs forbid the group. The session does not show any of its steps yet."""
    snapshot = session.snapshot
    bound: list[Pod] = []
    evicted: list[Pod] = []
    victims: list[Pod] = []
    asks: list[tuple[Pod, str]] = []
    for step in group:
        if isinstance(step, Bind):
            if not step.for_extender and (pod := snapshot.unplaced.get(step.uid)):
                bound.append(pod)
        elif isinstance(step, Evict):
            if pod := snapshot.pod(step.pod, step.uid):
                evicted.append(pod)
                if isinstance(step.cause, Preempted):
                    victims.append(pod)
        elif isinstance(step, Reserve) and step.nominate and (pod := snapshot.unplaced.get(step.uid)):
            asks.append((pod, step.node))
    if bound:
        return quota_refusal(session, bound) or incomplete_gang(session, bound)
    pods = [pod for pod, _ in asks]
    return (
        quota_refusal(session, pods, evicted)
        or broken_gang(session, victims)
        or guarantee_refusal(session, asks, victims)
    )
