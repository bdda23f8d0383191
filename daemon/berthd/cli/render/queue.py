"""Prints the answer of `explain queue`: where the queue stands, how its share comes about, and its loans."""

from berthd.cli.render.figures import ABSENT, amount, counted
from berthd.cli.render.terminal import Cell, Tone, Toned, heading, listed, say, table
from berthd.model.replies.pods import VictimReport
from berthd.model.replies.queues import QueueExplanation, ResourceShare

_LOANS = 10


def show_queue(explanation: QueueExplanation, wide: bool) -> None:
    queue = explanation.queue
    pods = f"{counted(queue.used.get('pods', 0), 'pod')} placed, {queue.pending_pods:,} pending"
    tone = Tone.WARNING if queue.closed or queue.state.startswith("below") else Tone.GOOD
    say(Toned(f"Queue {queue.path}{' is ' + queue.state if queue.state else ''}: {pods}.", tone))
    for rule in explanation.rules:
        say(rule, 2)
    heading("Share")
    _show_shares(explanation)
    if explanation.loans:
        heading("Loans")
        loans = [
            (loan.resource, amount(loan.resource, loan.amount), loan.lender, loan.borrower)
            for loan in explanation.loans
        ]
        listed(("RESOURCE", ">AMOUNT", "LENT BY", "TO"), loans, None if wide else _LOANS)
    if explanation.first_victims:
        heading("Reclaimed first")
        _show_victims(explanation.first_victims)
    if preemption := explanation.preemption:
        heading("Next in turn")
        outcome = (
            f"would preempt for room on {preemption.node}"
            if preemption.victims
            else f"preempts nobody: {preemption.why}"
        )
        say(f"{explanation.next_pod} {outcome}.", 2)
        if preemption.victims:
            _show_victims(preemption.victims)


def _show_shares(explanation: QueueExplanation) -> None:
    rows: list[dict[str, Cell]] = []
    for share in explanation.resources:
        figures = {
            ">USED": share.used,
            ">DEMAND": share.demand,
            ">SHARE": share.share,
            ">OF": share.pool,
            ">GUARANTEE": share.guaranteed,
            ">MAX": share.maximum,
            ">CEILING": share.ceiling,
            ">PAST USE": share.past_use,
        }
        cells: dict[str, Cell] = {header: amount(share.resource, figure) for header, figure in figures.items()}
        rows.append({"RESOURCE": share.resource, **cells, ">WEIGHT": _weight(explanation, share)})
    headers = [header for header in rows[0] if any(row[header] != ABSENT for row in rows)]
    table(headers, [[row[header] for header in headers] for row in rows], indent=2)
    print()
    for share in explanation.resources:
        say(f"{share.resource}: {share.why}.", 2)


def _weight(explanation: QueueExplanation, share: ResourceShare) -> str:
    """A weight for one resource, as Koordinator has them, is an amount of it."""
    if share.weight is None:
        return ABSENT
    return amount(share.resource, int(share.weight)) if explanation.queue.weight is None else f"{share.weight:g}"


def _show_victims(victims: list[VictimReport]) -> None:
    rows = [(victim.pod, victim.node, victim.queue or ABSENT, victim.priority) for victim in victims]
    table(("POD", "NODE", "QUEUE", ">PRIORITY"), rows, indent=2)
