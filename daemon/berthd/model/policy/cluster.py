"""Defines `[cluster]` and `[election]`: which cluster berthd serves, and how its replicas agree on a leader."""

from typing import Annotated

from xxhash import xxh32_hexdigest

from berthd.model.formats.errors import BadInput
from berthd.model.policy.base import Duration, FilePath, Section, doc

_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_LONGEST_LEASE_SECONDS = 3600


class ClusterSection(Section, frozen=True):
    """The cluster that berthd serves. With neither `kubeconfig` nor `in_cluster` it is the embedded one."""

    kubeconfig: Annotated[FilePath | None, doc("The kubeconfig file that names the API server and credentials.")] = None
    context: Annotated[str, doc("The kubeconfig's context to use. Empty: its `current-context`.")] = ""
    in_cluster: Annotated[bool, doc("Use the service account of the pod that berthd runs in.")] = False
    node_selector: Annotated[
        dict[str, str], doc("Manage only the nodes with these labels, to run one berthd for each pool.")
    ] = {}

    def __post_init__(self) -> None:
        if self.kubeconfig is not None and self.in_cluster:
            raise BadInput("set kubeconfig or in_cluster, not both")
        if self.context and self.kubeconfig is None:
            raise BadInput("context needs a kubeconfig")

    @property
    def is_embedded(self) -> bool:
        return self.kubeconfig is None and not self.in_cluster


class ElectionSection(Section, frozen=True):
    """Leader election on a Lease. Only the holder writes. The embedded cluster and a dry run hold no election."""

    enable: Annotated[bool, doc("Switch off only where no second berthd can ever run.")] = True
    namespace: Annotated[str, doc("The Lease's namespace.", pattern=rf"^{_DNS_LABEL}\Z", max_length=63)] = "kube-system"
    name: Annotated[
        str,
        doc(
            "The Lease's name. Empty: `berthd`, followed by a hash of `cluster.node_selector` if there is one.",
            pattern=rf"^({_DNS_LABEL}(\.{_DNS_LABEL})*)?\Z",
            max_length=253,
        ),
    ] = ""
    lease_duration: Annotated[Duration, doc("How long a standby waits for a silent leader.")] = Duration(12)
    renew_deadline: Annotated[Duration, doc("How long after its last renewal the leader stops writing.")] = Duration(8)
    retry_period: Annotated[Duration, doc("How often the leader renews and a standby looks.")] = Duration(1)

    def __post_init__(self) -> None:
        if self.retry_period < 0.05:
            raise BadInput(f"retry_period ({self.retry_period}) must be at least 50ms")
        if self.renew_deadline < 2 * self.retry_period:
            raise BadInput(
                f"renew_deadline ({self.renew_deadline}) must be at least twice retry_period ({self.retry_period})"
            )
        if not self.renew_deadline < self.lease_duration <= _LONGEST_LEASE_SECONDS:
            raise BadInput(
                f"lease_duration ({self.lease_duration}) must be longer than renew_deadline ({self.renew_deadline})"
                " and at most 1h"
            )

    def lease_key(self, cluster: ClusterSection) -> str:
        """Return the Lease's `namespace/name`. Unless the policy names one, each node pool gets its own."""
        pool = ",".join(f"{label}={value}" for label, value in sorted(cluster.node_selector.items()))
        default = f"berthd-{xxh32_hexdigest(pool.encode())}" if pool else "berthd"
        return f"{self.namespace}/{self.name or default}"
