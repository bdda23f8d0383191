"""A stand-in for every node's kubelet, on a real API server. It runs no containers."""

import json
import threading
from datetime import UTC, datetime
from http.client import HTTPException

from berthd.model.pod import PODS
from tests.support.admitting import SimulatedKubelet, rejected_at_restart
from tests.support.api import ApiError, key_of


class Kubelet:
    """Marks bound pods Running and Ready, and finishes their deletion. Use it in a `with`."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.started = {}
        """Node by pod uid, for every pod that it ever started."""
        self.terminated = []
        """The pods, as last seen, whose deletion it finished: evicted ones, and those deleted with a grace period."""
        self.rejected = {}
        """The reason by `namespace/name`, for every pod that failed NUMA admission, or admission after a restart."""
        self._admitters = {}
        self._reporting = set()
        self._unreported = set()
        self._holding = False
        self._seen = {}
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self._hang_up = lambda: None
        self._failure = None
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        while self._thread.is_alive():
            self._hang_up()
            self._thread.join(0.1)
        if self._failure is not None:
            raise self._failure

    def enforce(self, report, pool=None, reporting=True):
        """Create a topology report of any kind, and from now on admit pods to its node by berthd's kubelet model.

        While `reporting`, each change is written back at once; otherwise only when the test calls `report`.
        """
        admitter = SimulatedKubelet(json.dumps(report).encode(), pool)
        with self._lock:
            self.cluster.apply(report)
            self._admitters[admitter.node] = admitter
            if reporting:
                self._reporting.add(admitter.node)

    def report(self, node):
        with self._lock:
            self.cluster.apply(json.loads(self._admitters[node].report()))

    def restart(self, node):
        """Admit the node's pods again, and kill those for which the Node now has no room."""
        with self._lock:
            listed = self.cluster.list("pods", fieldSelector=f"spec.nodeName={node}")
            pods = [PODS.read(json.dumps(pod).encode()) for pod in listed]
            allocatable = self.cluster.get("nodes", node)["status"]["allocatable"]
            for key, reason in rejected_at_restart(pods, allocatable).items():
                self.rejected[key] = reason
                self.cluster.patch("pods", key, {"status": {"phase": "Failed", "reason": reason}}, "status")

    def hold_deletions(self):
        """Leave terminating pods in place, like containers that are slow to stop."""
        self._holding = True

    def release_deletions(self):
        with self._lock:
            self._holding = False
            self._sync_all()

    def finish(self, pod_key, phase="Succeeded"):
        """As when the pod's containers exit."""
        status = {"phase": phase, "conditions": [{"type": "Ready", "status": "False"}]}
        self.cluster.patch("pods", pod_key, {"status": status}, "status", "strategic")

    def _run(self):
        while not self._stopping.is_set():
            try:
                with self._lock:
                    version = self._sync_all()
                with self.cluster.watch("pods", resourceVersion=version, fieldSelector="spec.nodeName!=") as opened:
                    events, self._hang_up = opened
                    for event in events:
                        if event["type"] == "ERROR" or self._stopping.is_set():
                            break
                        with self._lock:
                            self._sync(event["object"], event["type"] == "DELETED")
            except (ApiError, OSError, HTTPException):
                self._stopping.wait(0.2)  # The API server may be restarting.
            except Exception as error:
                self._failure = error
                return

    def _sync_all(self):
        listing = self.cluster.call("GET", "/api/v1/pods?fieldSelector=spec.nodeName!=")
        for uid in self._seen.keys() - {pod["metadata"]["uid"] for pod in listing["items"]}:
            self._sync(self._seen[uid], gone=True)
        for pod in listing["items"]:
            self._sync(pod, gone=False)
            if pod["metadata"].get("deletionGracePeriodSeconds") == 0:  # the API server was killed while deleting it
                self.cluster.delete("pods", key_of(pod), uid=pod["metadata"]["uid"])
        return listing["metadata"]["resourceVersion"]

    def _sync(self, pod, gone):
        uid, node = pod["metadata"]["uid"], pod["spec"]["nodeName"]
        self._seen[uid] = pod
        ended = gone or pod["status"]["phase"] in ("Succeeded", "Failed")
        if ended and node in self._admitters and uid in self._admitters[node].holdings:
            self._admitters[node].release(uid)
            self._unreported.add(node)
        if gone:
            del self._seen[uid]
        elif pod["metadata"].get("deletionGracePeriodSeconds"):
            if not self._holding:
                self._finish_deletion(pod, ended)
        elif pod["status"]["phase"] == "Pending" and uid not in self.started:
            self._start(pod)
        for changed in self._unreported & self._reporting:
            self.report(changed)
            self._unreported.remove(changed)

    def _finish_deletion(self, pod, has_ended):
        """A kubelet reports a terminal phase before it deletes the pod."""
        if not has_ended:
            self._set_status(pod, {"phase": "Failed"})
        if self.cluster.delete("pods", key_of(pod), uid=pod["metadata"]["uid"]):
            self.terminated.append(pod)

    def _start(self, pod):
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        if admitter := self._admitters.get(pod["spec"]["nodeName"]):
            if reason := admitter.admit(PODS.read(json.dumps(pod).encode())):
                self.rejected[key_of(pod)] = reason
                self._set_status(
                    pod, {"phase": "Failed", "reason": reason, "message": "Pod was rejected", "startTime": now}
                )
                return
            admitter.start(pod["metadata"]["uid"])
            self._unreported.add(admitter.node)
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": now}
        if self._set_status(pod, {"phase": "Running", "startTime": now, "conditions": [ready]}):
            self.started[pod["metadata"]["uid"]] = pod["spec"]["nodeName"]

    def _set_status(self, pod, status):
        """Only on the version that was seen, so as never to undo a test's own change. A newer one is on its way."""
        patch = {"metadata": {"resourceVersion": pod["metadata"]["resourceVersion"]}, "status": status}
        try:
            return self.cluster.patch("pods", key_of(pod), patch, "status", "strategic")
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            return None
