"""Mirrors one Volcano session as a pinned snapshot, with Volcano's tentative placements on its overlay."""

from collections import defaultdict

from msgspec.structs import replace

from berthd.decide.placement.extender import charge, session_for_unseen, sure_nodes
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.table import Mask
from berthd.web.extender.volcano_json import PENDING, RELEASING, TENTATIVE, NodeInfo, Task, VolcanoJob


class VolcanoSession:
    def __init__(self, session: Session, opened: bool) -> None:
        self.session = session
        self.opened = opened
        """False for the temporary session that serves verbs which arrive while Volcano has opened none."""
        self.heard_at = session.now
        self._placed: dict[str, Pod] = {}
        """The pods, by uid, that Volcano has placed and the API server does not show there yet."""
        self._placed_on: defaultdict[str, set[str]] = defaultdict(set)
        self._announced: set[str] = set()
        """The uids that `allocateFunc` placed. A Volcano that has that verb also says when it undoes one."""
        self._sure: tuple[bytes, Mask] | None = None
        """The JSON of the last pod asked about, and the nodes that it surely fits, until the overlay changes."""

    def surely_fits(self, task: Task, info: NodeInfo) -> bool:
        """Answer from what `remember_fit` found, if Volcano's node has no news. False decides nothing."""
        row = self.session.table.rows.get(info.name)
        if row is None or self._sure is None or self._sure[0] != bytes(task.pod) or not self._sure[1][row]:
            return False
        tasks = info.present_tasks()
        return not (task.pod_uid() in self._placed or self._undone(info.name, tasks) or self._unknown(row, tasks))

    def remember_fit(self, task: Task) -> None:
        """Judge all nodes at once, since Volcano goes on to ask about the same pod for each of them."""
        if task.has_pod and (self._sure is None or self._sure[0] != bytes(task.pod)):
            self._sure = bytes(task.pod), sure_nodes(self.session, task.read_pod())

    def sync_node(self, info: NodeInfo) -> Session | None:
        """Return a session that shows the node as Volcano has it, or None if neither side describes the node."""
        tasks, row = info.present_tasks(), self.session.table.rows.get(info.name)
        if row is None:
            return self._unseen(info, tasks)
        for uid in self._undone(info.name, tasks):
            self.undo(uid)
        # What is already running took its CPUs before what Volcano has just placed.
        for task in sorted(self._unknown(row, tasks), key=lambda task: task.status in TENTATIVE):
            self.place(task, info.name)
        return self.session

    def _undone(self, node: str, tasks: list[Task]) -> set[str]:
        """Return the uids of the placements on the node that Volcano has given up without saying so."""
        placed_here = self._placed_on.get(node)
        return placed_here - {task.pod_uid() for task in tasks} - self._announced if placed_here else set()

    def _unknown(self, row: int, tasks: list[Task]) -> list[Task]:
        pods = self.session.states[row].pods
        return [task for task in tasks if task.uid not in pods or pods[task.uid].reserved_for]

    def sync_job(self, job: VolcanoJob) -> None:
        for task in filter(None, (job.tasks or {}).values()):
            if task.status in TENTATIVE:
                self.place(task, task.node_name)
            elif task.status == PENDING:
                self.undo(task.pod_uid())

    def place(self, task: Task, node: str, announced: bool = False) -> None:
        uid, state = task.pod_uid(), self.session.state(node)
        if state is None:
            return
        if uid not in state.pods or state.pods[uid].reserved_for:
            self.undo(uid)
            self._sure = None
            self._placed[uid] = charge(self.session, task.read_pod(), node)
            self._placed_on[node].add(uid)
        if announced and uid in self._placed:
            self._announced.add(uid)

    def undo(self, uid: str) -> None:
        """Give back a tentative placement, and restore the held room that it had used."""
        self._announced.discard(uid)
        if pod := self._placed.pop(uid, None):
            self._sure = None
            self._placed_on[pod.node].discard(uid)
            self.session.remove(pod)
            reservations = self.session.snapshot.reservations
            for held in reservations.get(uid, ()) + (reservations.get(pod.owner.uid, ()) if pod.owner else ()):
                if held.node == pod.node or held.uid == uid:
                    self.session.add(held)

    def _unseen(self, info: NodeInfo, tasks: list[Task]) -> Session | None:
        node = info.read_node()
        if node is None:
            return None
        pods = [task.read_pod() for task in tasks]
        session = session_for_unseen(self.session, replace(node, name=info.name), (pod for pod in pods if pod.node))
        for pod in pods:
            if not pod.node:
                charge(session, pod, info.name)
        return session


def releasing(session: Session, info: NodeInfo) -> list[Pod]:
    """Return the node's pods that Volcano is evicting or has seen terminating."""
    pods = session.states[session.table.rows[info.name]].pods
    return [pods[task.uid] for task in info.present_tasks() if task.status == RELEASING and task.uid in pods]
