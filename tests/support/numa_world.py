"""A small cluster in which a test plays the API server and the kubelets, step by step, against the real cache."""

import json

from msgspec.structs import replace

from berthd.decide.numa.description import describe
from berthd.decide.placement.pod import place
from berthd.explain.plan import offline_session
from berthd.model.annotations import declared_annotations
from berthd.model.assignments import annotations_of
from berthd.model.formats.manifests import manifests_in
from berthd.model.pod import PODS, Pod, read_pod
from berthd.model.policy.load import parse_policy
from berthd.state.cache import Cache
from berthd.state.session import Session
from berthd.state.views import Memo
from tests.support.planning import NOW


def parsed(pod):
    return read_pod(json.dumps(pod).encode())


class World:
    def __init__(self, *objects, policy=""):
        self.policy, self.now, self._stored = parse_policy(policy), NOW, {}
        self.restart()
        self.put(*objects)

    def restart(self):
        self._cache, self._memo = Cache(), Memo()
        for (kind, key), value in self._stored.items():
            self._cache.put(kind, key, value)
        self._facts = self._cache.publish(self.now)

    def put(self, *objects):
        for manifest in manifests_in(json.dumps(objects), "test") if objects else ():
            self._store(manifest.kind, manifest.key, manifest.read())
        self._publish()

    def put_pod(self, pod):
        self._store(PODS, pod.key, pod)
        self._publish()

    def delete(self, name):
        self._store(PODS, f"default/{name}", None)
        self._publish()

    def pod(self, name):
        return self._stored[PODS, f"default/{name}"]

    def update(self, name, **fields):
        self.put_pod(replace(self.pod(name), **fields))

    def start(self, name):
        self.update(name, phase="Running", started_at=self.now)

    def session(self):
        return Session(offline_session(self._facts, self.policy, self.now).snapshot, self.policy, self.now, self._memo)

    def schedule(self, *pods):
        """Place the pods in one session and bind those that fit. For each, the pod as bound or the refusal."""
        session = self.session()
        verdicts = [place(session, parsed(pod)) for pod in pods]
        for each in verdicts:
            if isinstance(each, Pod):
                annotations = declared_annotations({**each.annotations, **annotations_of(each.assignments)})
                self._store(PODS, each.key, replace(each, binding=False, assignments=(), annotations=annotations))
        self._publish()
        return verdicts

    def fits(self, pod):
        return isinstance(place(self.session(), parsed(pod)), Pod)

    def free(self, node="n1", resource="cpu"):
        zones = describe(self.session().state(node), self.policy.numa).zones
        return [zone.resources[resource].free for zone in zones]

    def _store(self, kind, key, value):
        self._stored[kind, key] = value
        self._cache.put(kind, key, value)
        if value is None:
            del self._stored[kind, key]

    def _publish(self):
        self.now += 0.1
        self._facts = self._cache.publish(self.now)
        self.now += 0.1
