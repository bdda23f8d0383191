"""Defines `[extender]` and `[crowding]`: how berthd answers kube-scheduler and Volcano."""

from typing import Annotated

from berthd.model.policy.base import Duration, FilePath, Section, doc


class ExtenderSection(Section, frozen=True):
    """Serving Volcano and kube-scheduler."""

    session_expiry: Annotated[Duration, doc("A Volcano session that is silent this long is dropped.")] = Duration(30)
    claim_hold: Annotated[
        Duration, doc("How long room is held from kube-scheduler's filter to its bind, for a pod with unbound claims.")
    ] = Duration(600)
    peers: Annotated[
        tuple[Annotated[str, doc("A base URL.", pattern=r"^https?://[^/\s]+/?$")], ...],
        doc("The base URLs of all berthds. A standby passes kube-scheduler's filter and bind on to the leader."),
    ] = ()
    peer_token_file: Annotated[FilePath | None, doc("A bearer token with the `write` right at the peers.")] = None
    peer_ca_file: Annotated[FilePath | None, doc("The authority that signed the peers' certificates.")] = None


class CrowdingSection(Section, frozen=True):
    """Keeping pods that request nothing off nodes that have many pods."""

    volcano: Annotated[bool, doc("Apply the rule to Volcano's `BestEffort` tasks.")] = False
    scheduler: Annotated[bool, doc("Apply the rule to berthd's own pods that request nothing.")] = False
    refuse_above: Annotated[int, doc("A node with more pods than this is refused.", ge=0)] = 10
    avoid_above: Annotated[int, doc("A node with more pods than this scores lower.", ge=0)] = 5
