"""Keeps track of the node's kubelet: its process, its settings and its pods."""

import os

from berthd.agent.cgroups import Cgroups, PodCgroup
from berthd.agent.files import Roots, read_bytes
from berthd.agent.kubelet_config import DEFAULT_ROOT, Flags, KubeletConfig, find_kubelet, kubelet_root, read_config
from berthd.agent.systemd_bus import BUS_SOCKET, SystemdBus
from berthd.model.formats.errors import BadInput

_SEARCH_EVERY_SECONDS = 10.0
_DEFAULTS = KubeletConfig()


def _systemd_of(roots: Roots) -> SystemdBus | None:
    """Return the way to the node's systemd, if that is its first process."""
    try:
        is_systemd = read_bytes(f"{roots.proc}/1/comm") == b"systemd\n"
    except BadInput:
        return None
    return SystemdBus(roots.on_host(BUS_SOCKET)) if is_systemd else None


class Kubelet:
    """The running kubelet. It reads its settings once, so they are read again only when it is replaced or not found."""

    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._pid: str | None = None
        self._flags: Flags | None = None
        self._search_at = float("-inf")
        self._systemd = _systemd_of(roots)
        self.cgroups = Cgroups(roots.cgroup, self._systemd)
        self.config: KubeletConfig | None = None
        """The last that could be read."""
        self.config_error: str | None = None

    def refresh(self, now: float) -> None:
        if self._pid and not self.config_error:
            if os.path.exists(f"{self._roots.proc}/{self._pid}"):
                return
        elif now < self._search_at:
            return
        self._search_at = now + _SEARCH_EVERY_SECONDS
        self._pid, self._flags = find_kubelet(self._roots.proc, self._pid) or (None, self._flags)
        self.cgroups = Cgroups(self._roots.cgroup, self._systemd)
        try:
            self.config = read_config(self._roots, self._flags) or self.config
            self.config_error = None
        except BadInput as error:
            self.config_error = str(error)

    def pods(self) -> dict[str, PodCgroup]:
        return self.cgroups.pods(self.cgroup_root)

    @property
    def cgroup_root(self) -> str:
        return (self.config or _DEFAULTS).cgroup_root

    @property
    def root(self) -> str:
        return kubelet_root(self._roots, self._flags)

    @property
    def device_checkpoint(self) -> str:
        """The path of the device manager's checkpoint, which the kubelet's `--root-dir` does not move."""
        name = "device-plugins/kubelet_internal_checkpoint"
        if self._roots.kubelet and os.path.exists(path := f"{self._roots.kubelet}/{name}"):
            return path
        return self._roots.on_host(f"{DEFAULT_ROOT}/{name}")

    @property
    def pod_logs(self) -> str:
        return self._roots.pod_logs or self._roots.on_host((self.config or _DEFAULTS).pod_logs_dir)
