"""Answers without a daemon, from the functions that the daemon's routes call."""

import argparse
import time
from collections.abc import Generator
from typing import Any

import msgspec

from berthd.cli.reading import chosen_cluster, events_in, list_cluster, manifests_at
from berthd.cli.terminal import Json, progress
from berthd.decide.explain.events import Event
from berthd.decide.explain.node import explain_node
from berthd.decide.explain.pod import explain_pod
from berthd.decide.outlook import finish, offline_session, outlook
from berthd.model.errors import BadInput
from berthd.model.policy.load import load_policy
from berthd.model.times import parse_time
from berthd.state.offline import facts_of
from berthd.state.session import Session


def as_json(answer: Any) -> Json:
    decoded: Json = msgspec.json.decode(msgspec.json.encode(answer))
    return decoded


class Local:
    def __init__(self, args: argparse.Namespace) -> None:
        try:
            self.now = parse_time(args.now) if args.now else time.time()
        except BadInput as error:
            raise BadInput(f"--now: {error}") from None
        self.policy = load_policy(args.config)
        self._events: list[Event] = []
        if args.filename:
            with progress("Reading objects"):
                manifests = manifests_at(args.filename)
                self.facts, self._events = facts_of(manifests, self.now), events_in(manifests)
        else:
            with progress("Listing the cluster"):
                self.facts = list_cluster(chosen_cluster(args.kubeconfig, args.context, self.policy.cluster), self.now)

    def session(self) -> Session:
        return offline_session(self.facts, self.policy, self.now)

    def plan(self) -> Json:
        return _worked_out(outlook(self.session()))

    def pod(self, key: str) -> Json:
        return _worked_out(explain_pod(self.session(), key, [each for each in self._events if each.subject == key]))

    def node(self, name: str) -> Json:
        return as_json(explain_node(self.session(), name, [each for each in self._events if each.subject == name]))

    def listing(self, what: str, namespace: str, selector: str, after: str = "") -> Json:
        return {}


def _worked_out(work: Generator[None, None, Any]) -> Json:
    with progress("Deciding"):
        return as_json(finish(work))
