"""Answers without a daemon, by calling the functions that the daemon's routes call."""

import time
from collections.abc import Generator
from typing import TypeVar

from berthd.cli.reading import chosen_cluster, events_in, list_cluster, manifests_at, stored_events, with_template_pods
from berthd.cli.render.lists import TableLayout
from berthd.cli.render.terminal import progress, warn
from berthd.cli.source import SourceOptions
from berthd.decide.queues.demand import misspelt_resources
from berthd.explain.events import EventQuery
from berthd.explain.lists import list_queues, timeline
from berthd.explain.node import explain_node
from berthd.explain.nodes import list_nodes
from berthd.explain.pending import list_pending
from berthd.explain.plan import apply_batch_figures, finish, offline_session, simulate
from berthd.explain.pod import Recalled, explain_pod
from berthd.explain.pod_groups import explain_pod_group, list_pod_groups
from berthd.explain.query import Query, parse_selector
from berthd.explain.queue import explain_queue
from berthd.model.formats.errors import BadInput
from berthd.model.formats.times import parse_time
from berthd.model.policy.cluster import ClusterSection
from berthd.model.policy.load import load_policy
from berthd.model.replies import Answer
from berthd.model.replies.events import Event, EventList
from berthd.model.replies.nodes import NodeExplanation
from berthd.model.replies.plans import ClusterPlan
from berthd.model.replies.pod_groups import PodGroupExplanation
from berthd.model.replies.pods import PodExplanation
from berthd.model.replies.queues import QueueExplanation
from berthd.state.offline import facts_of
from berthd.state.session import Session

T = TypeVar("T")


class Local:
    def __init__(self, options: SourceOptions) -> None:
        try:
            self.now = parse_time(options.now) if options.now else time.time()
        except BadInput as error:
            raise BadInput(f"--now: {error}") from None
        self.policy = load_policy(options.config)
        for warning in self.policy.warnings:
            warn(warning)
        self._cluster: ClusterSection | None = None
        if options.filename:
            with progress("Reading objects"):
                manifests = manifests_at(options.filename)
                self._saved_events = events_in(manifests)
                self.facts = with_template_pods(facts_of(manifests, self.now), manifests, self.policy, self.now)
        else:
            self._cluster = chosen_cluster(options.kubeconfig, options.context, self.policy.cluster)
            with progress("Listing the cluster"):
                self.facts = list_cluster(self._cluster, self.now)

    def session(self) -> Session:
        return offline_session(self.facts, self.policy, self.now)

    def plan(self) -> ClusterPlan:
        session = self.session()
        plan = _worked_out(simulate(session))
        for mistake in misspelt_resources(session):
            warn(mistake)
        return plan

    def pod(self, key: str) -> PodExplanation:
        return _worked_out(explain_pod(self.session(), key, Recalled(self._events_about("Pod", key))))

    def node(self, name: str) -> NodeExplanation:
        return explain_node(self._with_batch_figures(), name, self._events_about("Node", name))

    def queue(self, name: str) -> QueueExplanation:
        return _worked_out(explain_queue(self._with_batch_figures(), name))

    def pod_group(self, key: str) -> PodGroupExplanation:
        return _worked_out(explain_pod_group(self._with_batch_figures(), None, key))

    def listing(self, layout: TableLayout, namespace: str, selector: str, after: str) -> Answer:
        query = Query(namespace, parse_selector(selector))
        match layout.route:
            case "nodes":
                return _worked_out(list_nodes(self._with_batch_figures(), query))
            case "queues":
                return _worked_out(list_queues(self._with_batch_figures()))
            case "pending":
                return _worked_out(list_pending(self.session(), None, query))
            case "podgroups":
                return _worked_out(list_pod_groups(self._with_batch_figures(), None, query))
            case "timeline":
                return _worked_out(timeline(self.session(), (), query))
        snapshot, ours = self.session().snapshot, {"reportingController": "berthd"}
        events = stored_events(self._cluster, namespace, ours) if self._cluster else self._saved_events
        return EventList([event for event in events if EventQuery(query).wants(event, snapshot)])

    def _with_batch_figures(self) -> Session:
        session = self.session()
        finish(apply_batch_figures(session))
        return session

    def _events_about(self, kind: str, key: str) -> list[Event]:
        if self._cluster is None:
            return [event for event in self._saved_events if (event.kind, event.subject) == (kind, key)]
        from berthd.cluster.events import about

        try:
            return stored_events(self._cluster, *about(kind, key))
        except BadInput as error:
            warn(str(error))
            return []


def _worked_out(work: Generator[None, None, T]) -> T:
    with progress("Deciding"):
        return finish(work)
