// Pending pods, grouped by reason.

import { urlOf } from "./address.js";
import { el } from "./dom.js";
import { age, amounts, counted, number, sentence } from "./format.js";
import { card, empty, filter, more, podLink, table, title } from "./parts.js";

const LISTED = 10;
const LISTED_ALONE = 500;
const LISTED_REASONS = 50;

function group({ reason, count, oldest }, pods, query) {
  const row = (pod) => [podLink(pod.pod), age(pod.createdAt), number(pod.priority), pod.queue || "–", amounts(pod.requests)];
  return card(
    sentence(reason),
    counted(count, "pod"),
    pods.length > 0 && pods[0].why !== reason && el("p.example", el("b", `${pods[0].pod}: `), pods[0].why),
    el(".even", table(["Pod", ">Age", ">Priority", "Queue", "*Requests"], pods.map(row), pods.map(({ pod }) => pod))),
    count > pods.length && !query.like && !query.reason
      ? el("p.foot", el("a", { href: urlOf(["pending"], { ...query, like: oldest }) }, `and ${number(count - pods.length)} more`))
      : more(count - pods.length),
  );
}

function podGroups(groups) {
  const row = (each) => [each.group, age(each.createdAt), each.queue || "–", amounts(each.minResources), sentence(each.why)];
  const rows = table(["PodGroup", ">Age", "Queue", "Needs", "*Why"], groups.slice(0, LISTED_ALONE).map(row));
  return card("PodGroups with no pods", "a controller makes pods once its group is admitted", rows, more(groups.length - LISTED_ALONE));
}

export const pending = () => ({
  name: "Pending",
  head: el(
    ".head",
    title("Pending pods"),
    el(".controls", filter("namespace", "Namespace"), filter("selector", "Labels", "app=web"), filter("queue", "Queue", "root.batch")),
  ),
  // A reason's words change with the cluster, so a link to one names a pod that waits for it.
  load: (get, { namespace, selector, queue, reason, like }) =>
    get("pending", { namespace, labelSelector: selector, queue, reason, like, limit: reason || like ? LISTED_ALONE : LISTED }),
  draw({ reasons, items, groups }, query) {
    const byReason = Map.groupBy(items, (pod) => pod.reason);
    const isOneReason = query.reason || query.like;
    const isFiltered = query.namespace || query.selector || query.queue || query.reason;
    const hasLeft = query.like && !reasons.some(({ oldest }) => oldest === query.like) && !items.some(({ pod }) => pod === query.like);
    return [
      isOneReason && el("p", el("a", { href: urlOf(["pending"], { ...query, reason: "", like: "" }) }, "← All reasons")),
      hasLeft && el("p.notice", podLink(query.like), " is not among the waiting pods, so every reason is shown."),
      groups.length > 0 && !isOneReason && podGroups(groups),
      !reasons.length && empty(isFiltered ? "No waiting pod matches." : "No pod is waiting."),
      reasons.slice(0, LISTED_REASONS).map((each) => group(each, byReason.get(each.reason) ?? [], query)),
      more(reasons.length - LISTED_REASONS),
    ];
  },
});
