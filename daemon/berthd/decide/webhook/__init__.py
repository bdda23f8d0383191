"""Decides how the webhook changes a new pod: berthd's name and, if a profile says so, batch or Mid resources.

Applied to its own result, it changes nothing.
"""

from collections.abc import Iterable
from itertools import islice

import msgspec
from msgspec import Struct

from berthd.decide.webhook.conversion import (
    BATCH_NAMES,
    MID_NAMES,
    ResourceNames,
    container_effects,
    convert,
    namespace_effects,
    namespace_obstacles,
    requests_batch,
    rules_of,
)
from berthd.decide.webhook.patches import Json, json_patch, strategic_merge, with_metadata
from berthd.decide.webhook.profiles import PROFILED, Profiled, ProfileFailed, apply_profiles
from berthd.decide.webhook.schedulable import why_unschedulable
from berthd.model.batch.colocation_node import CLASS_LABEL, QOS_LABEL
from berthd.model.formats.quantity import MID_CPU
from berthd.model.formats.wire import decode
from berthd.model.policy.admission import BATCH_LABELS
from berthd.model.review import Draft
from berthd.state.session import Session

NOT_BATCH = "berthd.io/not-batch"
"""The annotation that says why a pod that a profile selected was not converted."""

_NAMES_BY_CLASS = {"koord-batch": BATCH_NAMES, "koord-mid": MID_NAMES}
_CLASS_BY_THOUSANDS = {9: "koord-prod", 7: "koord-mid", 5: "koord-batch", 3: "koord-free"}


class PodReview(Struct, frozen=True):
    pod: Json
    namespace: str
    uid: str
    may_read: bool
    """Whether the caller may learn the names and figures of other objects."""
    owner_kind: str | None = None
    """For a template, the kind that will own its pods."""


class Mutation(Struct, frozen=True):
    patch: tuple[Json, ...] = ()
    """A JSON Patch."""
    warnings: tuple[str, ...] = ()
    withheld: tuple[str, ...] = ()
    """What the caller was not told, for berthd's log."""


def admit(session: Session, review: PodReview) -> Mutation:
    return _Admission(session, review).decide()


def _draft_of(pod: Json) -> Draft:
    return decode(msgspec.json.encode(pod), Draft)


class _Admission:
    def __init__(self, session: Session, review: PodReview) -> None:
        self._session, self._review, self._draft = session, review, _draft_of(review.pod)
        self._owner_kind = review.owner_kind or self._draft.owner_kind
        self._rules = rules_of(session.snapshot, review.namespace)
        self._warnings: list[str] = []
        self._withheld: list[str] = []

    def decide(self) -> Mutation:
        pod = self._review.pod
        # A DaemonSet's pods must also reach nodes outside berthd's pool.
        if not self._is_for_berthd(self._draft) or self._owner_kind == "DaemonSet":
            return Mutation()
        changed = self._changed()
        if not self._is_for_berthd(draft := _draft_of(changed)):
            warning = "admitted unchanged, as a ClusterColocationProfile gives it a node or another scheduler"
            return Mutation(warnings=(warning,))
        names = self._session.policy.scheduler.names
        if draft.spec.scheduler_name not in names:
            changed = strategic_merge(changed, {"spec": {"schedulerName": names[0]}})
        if why := why_unschedulable(self._session, changed, self._review.namespace):
            return Mutation(warnings=(f"admitted unchanged, as {why}",))
        return Mutation(tuple(json_patch(pod, changed)), tuple(self._warnings), tuple(self._withheld))

    def _is_for_berthd(self, draft: Draft) -> bool:
        names = self._session.policy.scheduler.names
        return (
            bool(names) and not draft.spec.node_name and draft.spec.scheduler_name in ("", "default-scheduler", *names)
        )

    def _changed(self) -> Json:
        """Return the pod after its profiles. One that they would put on capacity which it cannot use stays ordinary."""
        profiled = self._profiled()
        pod, draft = profiled.pod, _draft_of(profiled.pod)
        labels = self._class_labels(draft, profiled.converts)
        if labels is None:
            return pod
        names = _NAMES_BY_CLASS[labels[CLASS_LABEL]]
        if not self._session.policy.colocation.top.enable:
            return self._review.pod
        if obstacle := self._obstacle(draft, labels, names):
            self._warnings.append(f"not turned into a batch pod: {obstacle}")
            return with_metadata(self._review.pod, annotations={NOT_BATCH: obstacle})
        effects = namespace_effects(draft.spec, names, self._rules)
        self._warnings += self._told(effects, "a ResourceQuota here treats batch pods differently")
        self._warnings += container_effects(draft.spec)
        # A label that the pod has is kept, since its controller may select by it.
        return convert(with_metadata(pod, labels=labels | draft.metadata.labels), draft.spec, names, self._rules)

    def _profiled(self) -> Profiled:
        review = self._review
        try:
            return apply_profiles(self._session.snapshot, review.pod, self._draft, self._rules.labels, review.uid)
        except ProfileFailed as error:
            self._warnings += self._told([str(error)], "a ClusterColocationProfile cannot be applied")
            return Profiled(review.pod)

    def _class_labels(self, draft: Draft, follows_its_class: bool) -> dict[str, str] | None:
        """Return the labels of the class that the pod is converted to, or None if it keeps its resources."""
        own = draft.metadata.labels
        if follows_its_class:
            by_qos = "koord-batch" if own.get(QOS_LABEL) == "BE" else ""
            name = own.get(CLASS_LABEL) or _CLASS_BY_THOUSANDS.get(draft.spec.priority // 1000, by_qos)
            if name in _NAMES_BY_CLASS:
                return {CLASS_LABEL: name}
        for profile in self._session.policy.admission.profiles:
            if profile.covers(self._rules.labels) and profile.selects(own, self._owner_kind):
                return profile.labels | BATCH_LABELS
        if requests_batch(draft.spec):
            return {CLASS_LABEL: "koord-batch"} if PROFILED in draft.metadata.annotations else dict(BATCH_LABELS)
        return None

    def _obstacle(self, draft: Draft, labels: dict[str, str], names: ResourceNames) -> str:
        for key in sorted(BATCH_LABELS.keys() & labels.keys()):
            if (own := draft.metadata.labels.get(key, labels[key])) != labels[key]:
                return f"it has the label {key}={own}"
        if draft.spec.resources.requests or draft.spec.resources.limits:
            return "it has pod-level resources, which cannot be batch resources"
        if names is MID_NAMES and not any(MID_CPU in state.node.allocatable for state in self._session.states):
            return f"no node offers {MID_CPU}"
        first = islice(namespace_obstacles(draft.spec, self._rules), 1)
        return "".join(self._told(first, "a LimitRange or ResourceQuota here rules it out"))

    def _told(self, details: Iterable[str], summary: str) -> list[str]:
        """Return the details to a caller that may read, and only the summary to any other."""
        details = list(details)
        if self._review.may_read or not details:
            return details
        self._withheld += details
        return [f"{summary}; berthd's log has the details"]
