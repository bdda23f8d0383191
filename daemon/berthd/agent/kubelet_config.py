"""Reads the kubelet's settings in the order that it does: its file, then its drop-ins, then its command line."""

import os
import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from berthd.agent.files import Missing, Roots, field, list_directory, read, read_bytes
from berthd.kubelet.demand import POD_LEVEL_MANAGERS
from berthd.model.formats.documents import decode_text, load_yaml
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.quantity import Quantity
from berthd.model.formats.wire import Wire

DEFAULT_ROOT = "/var/lib/kubelet"

_API_VERSION = "kubelet.config.k8s.io/v1beta1"
_MAX_CONFIG_BYTES = 256 << 10
_TEXT_FLAGS = {
    "cpu-manager-policy": "cpuManagerPolicy",
    "memory-manager-policy": "memoryManagerPolicy",
    "topology-manager-policy": "topologyManagerPolicy",
    "topology-manager-scope": "topologyManagerScope",
    "reserved-cpus": "reservedSystemCPUs",
    "cgroup-root": "cgroupRoot",
}
_MAP_FLAGS = {
    "cpu-manager-policy-options": "cpuManagerPolicyOptions",
    "topology-manager-policy-options": "topologyManagerPolicyOptions",
    "kube-reserved": "kubeReserved",
    "system-reserved": "systemReserved",
    "feature-gates": "featureGates",
}
_PATH_FLAGS = ("config", "config-dir", "root-dir")
_IN_A_POD = re.compile(rb"kubepods|/pod[0-9a-f]")

Flags = Mapping[str, str]


class KubeletConfig(Wire):
    cpu_manager_policy: Literal["none", "static"] = "none"
    cpu_manager_policy_options: dict[str, str | bool] = {}
    memory_manager_policy: Literal["None", "Static"] = "None"
    topology_manager_policy: Literal["none", "best-effort", "restricted", "single-numa-node"] = "none"
    topology_manager_scope: Literal["container", "pod"] = "container"
    topology_manager_policy_options: dict[str, str | bool | int] = {}
    reserved_system_cpus: str = msgspec.field(default="", name="reservedSystemCPUs")
    kube_reserved: dict[str, Quantity] = {}
    system_reserved: dict[str, Quantity] = {}
    feature_gates: dict[str, str | bool] = {}
    cgroup_root: str = "/"
    pod_logs_dir: str = "/var/log/pods"

    @property
    def options(self) -> tuple[str, ...]:
        """The policy options, and the one feature gate that changes admission, that are on in any of Go's spellings."""
        options = {**self.cpu_manager_policy_options, **self.topology_manager_policy_options}
        options.pop("max-allowable-numa-nodes", None)
        options[POD_LEVEL_MANAGERS] = self.feature_gates.get(POD_LEVEL_MANAGERS, False)
        return tuple(sorted(name for name, value in options.items() if str(value).lower() in ("1", "t", "true")))


_KEYS = frozenset(KubeletConfig.__struct_encode_fields__)


def find_kubelet(proc_root: str, likely_pid: str | None) -> tuple[str, Flags] | None:
    """Return the running kubelet's pid and flags."""
    try:
        pids = [name for name in list_directory(proc_root) if name.isdigit()]
    except BadInput:
        return None
    for pid in sorted(pids, key=lambda pid: (pid != likely_pid, len(pid), pid)):
        try:
            if read_bytes(f"{proc_root}/{pid}/comm") == b"kubelet\n" and _belongs_to_node(f"{proc_root}/{pid}"):
                return pid, read(f"{proc_root}/{pid}/cmdline", parse_flags)
        except BadInput:
            continue
    return None


def _belongs_to_node(process: str) -> bool:
    """Return whether a process is root's and in no pod. Anybody can call one `kubelet`, and pods may run real ones."""
    real_uid = field(read_bytes(f"{process}/status"), b"Uid:").split()[:1]
    return real_uid == [b"0"] and not _IN_A_POD.search(read_bytes(f"{process}/cgroup"))


def parse_flags(cmdline: bytes) -> Flags:
    if not cmdline.endswith(b"\0"):
        raise BadInput("empty or cut short")
    flags: dict[str, str] = {}
    words = iter(os.fsdecode(cmdline[:-1]).split("\0"))
    for word in words:
        name, has_value, value = word.removeprefix("--").partition("=")
        name = name.replace("_", "-")
        if word.startswith("--") and (name in _TEXT_FLAGS or name in _MAP_FLAGS or name in _PATH_FLAGS):
            value = value if has_value else next(words, "")
            flags[name] = f"{flags[name]},{value}" if name in _MAP_FLAGS and name in flags else value
    return flags


def kubelet_root(roots: Roots, flags: Flags | None) -> str:
    return roots.kubelet or roots.on_host((flags or {}).get("root-dir") or DEFAULT_ROOT)


def read_config(roots: Roots, flags: Flags | None) -> KubeletConfig | None:
    """Return the settings, or None when there is neither a kubelet (`flags`) nor a file in the usual place."""
    settings: dict[str, Any] = {}
    if flags is None and roots.kubelet_config is None:
        try:
            settings = _merged({}, read(f"{kubelet_root(roots, None)}/config.yaml", parse_config_file))
        except Missing:
            return None
    flags = flags or {}
    for path in _config_files(roots, flags):
        settings = _merged(settings, read(path, parse_config_file))
    for name, text in flags.items():
        if name in _TEXT_FLAGS:
            settings[_TEXT_FLAGS[name]] = text
        elif name in _MAP_FLAGS:  # a flag replaces the whole map, but for the feature gates
            pairs = (pair.partition("=") for pair in text.split(",") if pair)
            kept = settings.get("featureGates", {}) if name == "feature-gates" else {}
            settings[_MAP_FLAGS[name]] = kept | {key.strip(): value.strip() for key, _, value in pairs}
    try:
        return _convert(settings)
    except BadInput as error:
        raise BadInput(f"the kubelet's command line: {error}") from None


def _merged(settings: Mapping[str, Any], patch: Mapping[str, Any]) -> dict[str, Any]:
    """Apply a JSON merge patch, as the kubelet does with a drop-in: maps are merged, and null removes a key."""
    merged = dict(settings)
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):  # no setting that is read here nests any deeper
            merged[key] = {name: entry for name, entry in (merged.get(key, {}) | value).items() if entry is not None}
        else:
            merged[key] = value
    return merged


def _config_files(roots: Roots, flags: Flags) -> list[str]:
    def located(flag: str) -> str:
        if not os.path.isabs(flags[flag]):
            raise BadInput(f"the kubelet's --{flag} is the relative path {quoted(flags[flag])}; make it absolute")
        return roots.on_host(flags[flag])

    main = roots.kubelet_config or (flags.get("config") and located("config"))
    paths = [main] if main else []
    # --kubelet-config is for an agent that cannot see the kubelet's own files, so it must do without the drop-ins too.
    if flags.get("config-dir") and not (roots.kubelet_config and not os.path.isdir(roots.on_host(flags["config-dir"]))):
        paths += _drop_ins(located("config-dir"))
    return paths


def _drop_ins(directory: str) -> list[str]:
    paths = []
    for name in sorted(list_directory(directory)):
        path = f"{directory}/{name}"
        if os.path.isdir(path) and not os.path.islink(path):
            paths += _drop_ins(path)
        elif name.endswith(".conf"):
            paths.append(path)
    return paths


def parse_config_file(content: bytes) -> dict[str, Any]:
    """Return the settings that matter here, nulls included. Like the kubelet, it reads only the first YAML document."""
    if len(content) > _MAX_CONFIG_BYTES:
        raise BadInput(f"larger than {_MAX_CONFIG_BYTES >> 10} KiB")
    document = next(iter(load_yaml(decode_text(content, "not text"), "not YAML or JSON", lenient=True)), None)
    if not isinstance(document, dict) or document.get("kind") != "KubeletConfiguration":
        raise BadInput("not a KubeletConfiguration")
    if (version := document.get("apiVersion")) != _API_VERSION:
        found = quoted(version) if isinstance(version, str) else "missing"
        raise BadInput(f"apiVersion is {found}; the agent knows {_API_VERSION}")
    settings = {key: value for key, value in document.items() if key in _KEYS}
    _convert(_merged({}, settings))
    return settings


def _convert(settings: Mapping[str, Any]) -> KubeletConfig:
    """Check the settings' types. As in Go, an empty string means the default."""
    try:
        return msgspec.convert({key: value for key, value in settings.items() if value != ""}, KubeletConfig)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(str(error)) from None
