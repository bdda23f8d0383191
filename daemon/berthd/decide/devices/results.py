"""Writes a claim's picks down as the allocation that its status will have."""

import uuid
from collections.abc import Mapping, Sequence

import msgspec

from berthd.decide.devices.search import Pick
from berthd.model.devices.claims import AllocatedDevices, Allocation, ClaimAssignment, ClaimSpec, DeviceResult
from berthd.model.devices.classes import DeviceClass
from berthd.model.devices.slices import on_node
from berthd.model.formats.quantity import NANOS, format_quantity
from berthd.model.formats.selectors import NodeSelector, NodeTerm


def claim_assignment(
    key: str, uid: str, spec: ClaimSpec, picks: Sequence[Pick], node: str, classes: Mapping[str, DeviceClass]
) -> ClaimAssignment:
    results = tuple(_result(uid or key, pick) for pick in picks)
    allocation = Allocation(AllocatedDevices(results), _node_selector(picks, node))
    return ClaimAssignment(key, uid, allocation, _config(spec, picks, classes))


def _result(claim_uid: str, pick: Pick) -> DeviceResult:
    device, request = pick.device, pick.request
    is_share = device.is_shareable and not request.admin_access
    share_name = "/".join((claim_uid, request.name, *device.id))
    return DeviceResult(
        request.name,
        *device.id,
        admin_access=request.admin_access,
        share_id=str(uuid.uuid5(uuid.NAMESPACE_OID, share_name)) if is_share else "",
        consumed_capacity={device.capacity[name].name: format_nanos(amount) for name, amount in pick.share.items()},
        tolerations=request.tolerations,
        binding_conditions=device.binding_conditions,
        binding_failure_conditions=device.binding_failure_conditions,
    )


def format_nanos(nanos: int) -> str:
    if nanos % NANOS == 0:
        return format_quantity("", nanos // NANOS)
    return f"{nanos}n" if nanos % 10**6 else f"{nanos // 10**6}m"


def _node_selector(picks: Sequence[Pick], node: str) -> NodeSelector | None:
    """Return the nodes that can use all the devices."""
    if any(pick.device.node or pick.device.binds_to_node or len(pick.device.reach or ()) > 1 for pick in picks):
        return NodeSelector((on_node(node),))
    terms = [term for pick in picks for term in pick.device.reach or ()]
    expressions = tuple(dict.fromkeys(rule for term in terms for rule in term.match_expressions))
    fields = tuple(dict.fromkeys(rule for term in terms for rule in term.match_fields))
    return NodeSelector((NodeTerm(expressions, fields),)) if terms else None


def _config(spec: ClaimSpec, picks: Sequence[Pick], classes: Mapping[str, DeviceClass]) -> bytes:
    """Return the config of each class that is used, and then the claim's own for the alternatives that were chosen."""
    chosen = list(dict.fromkeys(pick.request for pick in picks))
    entries = []
    for name in dict.fromkeys(request.device_class for request in chosen):
        users = [request.name for request in chosen if request.device_class == name]
        entries += [
            {"source": "FromClass", "requests": users, "opaque": msgspec.Raw(raw)} for raw in classes[name].config
        ]
    for requests, raw in spec.config:
        if not requests or any(request.is_among(requests) for request in chosen):
            entries.append({"source": "FromClaim", "requests": requests, "opaque": msgspec.Raw(raw)})
    return msgspec.json.encode(entries)
