"""Checks a transaction again on the newest state. Planners work on older snapshots, and this makes that safe."""

from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.eviction.protections import Eviction, eviction_refusal
from berthd.decide.fit import EXTENDER_FILTERS, FILTERS, fit_for
from berthd.decide.gangs.quota import incomplete_gang
from berthd.decide.placeholders import placeholder_for, take_over_reservation
from berthd.decide.queues.quota import quota_refusal
from berthd.decide.refusal import Refusal
from berthd.decide.reservation_objects import reservation_assignment
from berthd.decide.steps import Bind, Evict, Release, Reserve, Transaction
from berthd.model.groups.yunikorn import SLOT, template_pod
from berthd.model.pod import Pod, read_pod
from berthd.state.session import Session
from berthd.state.snapshot import LENT_ROOM, Hold, LentRoom

_EVICTION_HOLD_SECONDS = 300.0
"""An eviction that never shows in the facts, as in a dry run, stops counting after this long."""


class Outdated(Refusal, frozen=True):
    """The plan speaks of something that is no longer so."""

    what: str

    def summary(self) -> str:
        return self.what


class Granted(Struct, frozen=True):
    holds: tuple[tuple[Bind | Evict | Reserve, Hold], ...]
    """The steps that are to be carried out, each with its hold."""
    already_gone: tuple[str, ...] = ()
    """The uids of victims that have left by themselves, and so need no eviction."""


def grant(session: Session, transaction: Transaction) -> Granted | Refusal:
    """Apply the whole transaction to the session, or leave the session as it was and say why."""
    mark = session.mark()
    verdict = _apply(session, transaction)
    if isinstance(verdict, Refusal):
        session.undo(mark)
    else:
        _promised(session).update((hold.pod.uid, hold.pod) for _, hold in verdict.holds if not hold.loan)
        _update_lent_room(session, transaction, [hold for _, hold in verdict.holds])
    return verdict


def _update_lent_room(session: Session, transaction: Transaction, holds: list[Hold]) -> None:
    """Change the session's lent room as `Holds` will change the next snapshot's."""
    lent = session.lent
    if loans := [hold for hold in holds if hold.loan]:
        session.lent = LentRoom(loans)
    elif lent and (Release(LENT_ROOM) in transaction or any(hold.pod.uid in lent.beneficiaries for hold in holds)):
        session.lent = None


def _apply(session: Session, transaction: Transaction) -> Granted | Refusal:
    binds = [step for step in transaction if isinstance(step, Bind)]
    reserves = [step for step in transaction if isinstance(step, Reserve)]
    evictions, already_gone = _find_victims(session, transaction)
    if already_gone and any(step.for_owner for step in reserves):
        return Outdated("the pod that was to move is gone or already leaving")
    for step in transaction:
        if isinstance(step, Release):
            _release(session, step.hold_id)
    if refusal := _admission_refusal(session, binds, reserves, evictions):
        return refusal
    holds: list[tuple[Bind | Evict | Reserve, Hold]] = []
    for eviction, victim in evictions:
        session.add(evicting := victim.marked_evicting())
        holds.append((eviction, Hold(evicting, session.now + _EVICTION_HOLD_SECONDS)))
    for bind in binds:
        if isinstance(hold := _bind(session, bind), Refusal):
            return hold
        holds.append((bind, hold))
    if reserves:
        if isinstance(reserved := _reserve_all(session, reserves, [pod for _, pod in evictions]), Refusal):
            return reserved
        holds += zip(reserves, reserved, strict=True)
    return Granted(tuple(holds), tuple(already_gone))


def _find_victims(session: Session, transaction: Transaction) -> tuple[list[tuple[Evict, Pod]], list[str]]:
    """Return the evictions that are still needed, each with its pod, and the uids of the victims that have left."""
    needed, already_gone = [], []
    for step in transaction:
        if isinstance(step, Evict):
            observed = session.snapshot.pod(step.pod, step.uid)
            pod = session.charged(observed) if observed else None
            if pod is None or pod.leaving:
                already_gone.append(step.uid)
            else:
                needed.append((step, pod))
    return needed, already_gone


def _admission_refusal(
    session: Session, binds: list[Bind], reserves: list[Reserve], evictions: list[tuple[Evict, Pod]]
) -> Refusal | None:
    """Return why queues, gangs or protections forbid the steps, of which the session shows only the releases."""
    unplaced, victims = session.snapshot.unplaced, [pod for _, pod in evictions]
    bound = [pod for step in binds if not step.for_extender and (pod := unplaced.get(step.uid))]
    slots = [template_pod(step.manifest) for step in reserves if step.beneficiary.startswith(SLOT) and not step.loan]
    bound += slots if bound else ()
    if bound and (refusal := quota_refusal(session, bound) or incomplete_gang(session, bound)):
        return refusal
    preemptors = [(pod, step.node) for step in reserves if step.nominate and (pod := unplaced.get(step.uid))]
    if preemptors and (refusal := quota_refusal(session, [*(pod for pod, _ in preemptors), *slots], victims)):
        return refusal
    for cause in {step.cause for step, _ in evictions}:
        if refusal := eviction_refusal(session, Eviction(cause, victims, preemptors)):
            return refusal
    return None


def _promised(session: Session) -> dict[str, Pod]:
    """Return, by uid, the pods of the transactions granted in this session, which its snapshot does not show."""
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
    pod, held = session.snapshot.unplaced.get(step.uid), _held(session, step.uid)
    if pod is None or (held and held.binding):
        return Outdated(f"pod {step.pod} is no longer pending")
    if (row := session.table.rows.get(step.node)) is None:
        return Outdated(f"node {step.node} is gone")
    used = take_over_reservation(session, pod, step.node)
    if held:
        session.remove(held)
    fit = fit_for(session, pod, EXTENDER_FILTERS if step.for_extender else FILTERS)
    if refusal := fit.check(row):
        return refusal
    placed = fit.placed(row)
    if used and (consumed := reservation_assignment(session, used)):
        placed = replace(placed, assignments=(*placed.assignments, consumed))
    session.add(placed)
    uses = session.snapshot.holds.get(used.uid) if used else None
    remainder = session.charged(uses.pod) if uses else None
    return Hold(placed, uses=uses, leaves=replace(uses, pod=remainder) if uses and remainder else None)


def _reserve_all(session: Session, steps: list[Reserve], victims: list[Pod]) -> list[Hold] | Refusal:
    """Check every reservation in one picture of the future, where the victims and the leaving pods are gone."""
    for step in steps:
        _release(session, step.hold_id)
    holds = []
    with session.trial():
        targets = filter(None, map(session.state, {step.node for step in steps}))
        for gone in [*victims, *(pod for state in targets for pod in state.pods.values() if pod.frees_room)]:
            session.remove(gone)
        for step in steps:
            if isinstance(hold := _reserve(session, step), Refusal):
                return hold
            if not hold.loan:
                session.add(hold.pod)
            holds.append(hold)
    for hold in holds:
        if not hold.loan:
            session.add(hold.pod)
    return holds


def _reserve(session: Session, step: Reserve) -> Hold | Refusal:
    pod = session.snapshot.pod(step.pod, step.uid) or (read_pod(step.manifest) if step.manifest else None)
    held = _held(session, step.hold_id)
    if pod is None or (held and held.binding) or (not step.for_owner and (pod.node or pod.finished)):
        return Outdated(f"pod {step.pod} is gone or no longer pending")
    if (row := session.table.rows.get(step.node)) is None:
        return Outdated(f"node {step.node} is gone")
    if step.for_owner and pod.owner is None:
        return Outdated(f"pod {step.pod} has no owner to replace it")
    session.remove(pod)
    beneficiary = step.beneficiary or (pod.owner.uid if step.for_owner and pod.owner else pod.uid)
    placeholder = placeholder_for(pod, step.hold_id, beneficiary)
    if step.loan or not step.checked:
        return Hold(replace(placeholder, node=step.node), step.expires_at, loan=step.loan)
    fit = fit_for(session, placeholder, EXTENDER_FILTERS if step.for_extender else FILTERS)
    if refusal := fit.check(row):
        return refusal
    return Hold(replace(fit.placed(row), binding=False), step.expires_at)
