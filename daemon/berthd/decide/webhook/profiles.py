"""Applies ClusterColocationProfiles to a new pod, as Koordinator's webhook does: all that match, in name order."""

from collections.abc import Mapping

from msgspec import Struct
from xxhash import xxh32_intdigest

from berthd.decide.webhook.patches import Json, UnsupportedPatch, strategic_merge, with_metadata
from berthd.model.batch.colocation_node import QOS_LABEL
from berthd.model.batch.profiles import COLOCATION_PROFILES, ProfileSpec
from berthd.model.groups import PRIORITY_CLASSES
from berthd.model.review import Draft
from berthd.state.snapshot import Snapshot

PROFILED = "berthd.io/profiled"
"""Marks a pod that has had its profiles, so that a second call neither adds a suffix nor draws its lot again."""
_SUB_PRIORITY_LABEL = "koordinator.sh/priority"


class ProfileFailed(Exception):
    """The message names the profile and the cause."""


class Profiled(Struct, frozen=True):
    pod: Json
    converts: bool = False
    """Whether the pod's resources are to follow its Koordinator class."""


def apply_profiles(
    snapshot: Snapshot, pod: Json, draft: Draft, namespace_labels: Mapping[str, str], review_uid: str
) -> Profiled:
    """Return the pod after its profiles. `review_uid` is random, and decides for those that have a probability."""
    matching = [
        profile
        for _, profile in sorted(snapshot.objects(COLOCATION_PROFILES).items())
        if profile.namespaces.matches(namespace_labels) and profile.pods.matches(draft.metadata.labels)
    ]
    if not matching or PROFILED in draft.metadata.annotations:
        return Profiled(pod)
    drawn = [
        profile
        for profile in matching
        if xxh32_intdigest(f"{review_uid}/{profile.name}".encode(errors="replace")) % 100 < profile.percent
    ]
    for profile in drawn:
        try:
            pod = _apply(snapshot, pod, profile.spec)
        except UnsupportedPatch as error:
            raise ProfileFailed(f"ClusterColocationProfile {profile.name} cannot be applied: {error}") from None
    marked = with_metadata(pod, annotations={PROFILED: "true"})
    return Profiled(marked, bool(drawn) and not any(profile.keeps_resources for profile in matching))


def _apply(snapshot: Snapshot, pod: Json, profile: ProfileSpec) -> Json:
    metadata = pod.get("metadata") or {}
    labels = _copied(metadata.get("labels"), profile.labels, profile.label_keys_mapping)
    annotations = _copied(metadata.get("annotations"), profile.annotations, profile.annotation_keys_mapping)
    labels |= {key: labels[key] + suffix for key, suffix in profile.label_suffixes.items() if key in labels}
    if profile.qos_class:
        labels[QOS_LABEL] = profile.qos_class
    if profile.koordinator_priority is not None:
        labels[_SUB_PRIORITY_LABEL] = str(profile.koordinator_priority)
    spec: Json = {"schedulerName": profile.scheduler_name} if profile.scheduler_name else {}
    if name := profile.priority_class_name:
        # The API server refuses a pod whose priority or preemption policy differs from its class's.
        if (found := snapshot.objects(PRIORITY_CLASSES).get(name)) is None:
            raise UnsupportedPatch(f"there is no PriorityClass {name}")
        spec |= {"priorityClassName": name, "priority": found.value, "preemptionPolicy": found.preemption_policy}
    changes = {"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}
    patched: Json = strategic_merge(strategic_merge(pod, changes), profile.patch)
    return patched


def _copied(own: Mapping[str, str] | None, added: Mapping[str, str], copies: Mapping[str, str]) -> dict[str, str]:
    merged = {**(own or {}), **added}
    return merged | {target: merged.get(source, "") for source, target in copies.items()}
