"""Knows which running pods are a job's driver, whose eviction would end the whole job."""

from collections import Counter

from berthd.model.job_roles import has_driver_label
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.views import PodIndex


class Drivers(PodIndex):
    def __init__(self) -> None:
        super().__init__()
        self.keys: Counter[str] = Counter()
        """The pods that are labelled as a driver, or that own a pod on a node."""

    def count(self, pod: Pod, times: int) -> None:
        if pod.owner and pod.owner.kind == "Pod":
            key = f"{pod.namespace}/{pod.owner.name}"
        elif has_driver_label(pod):
            key = pod.key
        else:
            return
        self.keys[key] += times
        if not self.keys[key]:
            del self.keys[key]


def driver_keys(session: Session) -> Counter[str]:
    return session.view(Drivers, Drivers).keys
