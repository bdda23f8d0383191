"""What volumes add to the cost of placing a pod, on a made-up cluster. Decisions only: nothing is written."""

import time
from collections.abc import Callable
from typing import Any

from berthd.decide.placement.pod import place
from berthd.model.pod import Pod
from berthd.state.session import Session
from tests.support import storage
from tests.support.objects import node, pod
from tests.support.planning import session_of

_VOLUMES_PER_NODE = 4
_PODS_PER_SESSION = 256


def _cluster(nodes: int) -> list[Any]:
    objects = [storage.storage_class("local"), storage.storage_class("made", storage.DRIVER), storage.csi_driver()]
    for number in range(nodes):
        name = f"n{number}"
        objects += [node(name, cpu=64, memory="256Gi"), storage.csi_node(name, {storage.DRIVER: 25})]
        objects.append(storage.capacity(name, "made", "1Ti", {storage.HOSTNAME: name}))
        objects += [storage.volume(f"{name}-{each}", on=name) for each in range(_VOLUMES_PER_NODE)]
        objects += storage.bound(storage.claim(f"running-{name}", "made"), storage.volume(f"running-{name}", "made"))
        objects.append(storage.pod_with(f"running-{name}", f"running-{name}", on=name))
    return objects


def _claimed(of_class: str) -> Callable[[str, int], list[Any]]:
    return lambda name, _: [storage.claim(name, of_class), storage.pod_with(name, name)]


def _bound(name: str, number: int) -> list[Any]:
    return [*storage.bound(storage.claim(name), storage.volume(name, on=f"n{number}")), storage.pod_with(name, name)]


_KINDS: dict[str, Callable[[str, int], list[Any]]] = {
    "no volume": lambda name, _: [pod(name)],
    "a bound local volume": _bound,
    "a free local volume": _claimed("local"),
    "a volume to provision": _claimed("made"),
}


def run(quick: bool) -> None:
    nodes = 500 if quick else 5000
    names = {kind: [f"p{position}-{n}" for n in range(_PODS_PER_SESSION)] for position, kind in enumerate(_KINDS)}
    pending = [each for kind, make in _KINDS.items() for n, name in enumerate(names[kind]) for each in make(name, n)]
    first = session_of(_cluster(nodes) + pending)
    for kind in _KINDS:
        place(first, first.snapshot.unplaced[f"default/{names[kind].pop()}"])  # builds the indexes, as start-up does
    print(f"{nodes} nodes, {nodes * _VOLUMES_PER_NODE} free local volumes, {nodes} capacities")
    plain_seconds = 0.0
    for kind in _KINDS:
        session, started = Session(first.snapshot, first.policy, first.now, first.memo), time.process_time()
        verdicts = [place(session, session.snapshot.unplaced[f"default/{name}"]) for name in names[kind]]
        seconds = (time.process_time() - started) / len(verdicts)
        plain_seconds = plain_seconds or seconds
        placed = f"{sum(isinstance(each, Pod) for each in verdicts)} of {len(verdicts)} placed"
        print(f"{kind:<24}{seconds * 1e6:8.0f} µs of CPU per pod{seconds / plain_seconds:6.1f}x  {placed}")
