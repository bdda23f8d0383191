"""The batch pods that the agent has been told of, kept on disk so that their limits return after a reboot."""

import logging
import os
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Literal

import msgspec

from berthd.agent.files import Missing, failure, read
from berthd.model.batch.push import BatchPod
from berthd.model.formats.errors import BadInput, printable
from berthd.model.formats.wire import Wire, decode

log = logging.getLogger(__name__)


class _BatchPodsJson(Wire):
    version: Literal[1]
    pods: tuple[BatchPod, ...]


def batch_pods_path(directory: str) -> str:
    return f"{directory}/batch-pods.json"


class KnownBatchPods:
    """A pod stays known while it has a cgroup, even if a reply leaves it out.

    A standby may not have seen its binding yet, and a pod that was deleted by force may still be running.
    """

    def __init__(self, directory: str) -> None:
        self._path = batch_pods_path(directory)
        self.pods: tuple[BatchPod, ...] = ()
        try:
            self.pods = read(self._path, lambda content: decode(content, _BatchPodsJson)).pods
        except Missing:
            pass
        except BadInput as error:
            log.warning("batch pods get their limits only once a daemon answers: %s", printable(str(error)))
        self._saved = self.pods

    def update(self, ordered: Iterable[BatchPod], with_cgroup: Container[str]) -> None:
        by_uid = {pod.uid: pod for pod in self.pods if pod.uid in with_cgroup} | {pod.uid: pod for pod in ordered}
        self.pods = tuple(by_uid[uid] for uid in sorted(by_uid))

    def save(self) -> None:
        """Write the pods to disk if they have changed. Raises `BadInput`."""
        if self.pods == self._saved:
            return
        try:
            if self.pods:
                os.makedirs(os.path.dirname(self._path), mode=0o700, exist_ok=True)
                Path(f"{self._path}.new").write_bytes(msgspec.json.encode(_BatchPodsJson(1, self.pods)))
                os.replace(f"{self._path}.new", self._path)
            else:
                Path(self._path).unlink(missing_ok=True)
        except OSError as error:
            raise failure(self._path, error) from None
        self._saved = self.pods
