// Pending pods, grouped by reason.

import { urlOf } from "./address.js";
import { el } from "./dom.js";
import { age, amounts, counted, number, sentence } from "./format.js";
import { card, empty, filter, more, podLink, table, title } from "./parts.js";

const LISTED = 10;
const LISTED_ALONE = 500;
const LISTED_REASONS = 50;

function group({ reason, count }, pods, query) {
  const row = (pod) => [podLink(pod.pod), age(pod.createdAt), number(pod.priority), pod.queue || "–", amounts(pod.requests)];
  const isCut = count > pods.length;
  return card(
    sentence(reason),
    counted(count, "pod"),
    pods.length > 0 && pods[0].why !== reason && el("p.example", el("b", `${pods[0].pod}: `), pods[0].why),
    el(".even", table(["Pod", ">Age", ">Priority", "Queue", "*Requests"], pods.map(row))),
    isCut && !query.reason
      ? el("p.foot", el("a", { href: urlOf(["pending"], { ...query, reason }) }, `and ${number(count - pods.length)} more`))
      : more(count - pods.length),
  );
}

export const pending = () => ({
  name: "Pending",
  head: el(".head", title("Pending pods"), el(".controls", filter("namespace", "Namespace"), filter("selector", "Labels", "app=web"))),
  load: (get, { namespace, selector, reason }) =>
    get("pending", { namespace, labelSelector: selector, reason, limit: reason ? LISTED_ALONE : LISTED }),
  draw({ reasons, items }, query) {
    const byReason = Map.groupBy(items, (pod) => pod.reason);
    const isFiltered = query.namespace || query.selector || query.reason;
    return [
      query.reason && el("p", el("a", { href: urlOf(["pending"], { ...query, reason: "" }) }, "← All reasons")),
      !reasons.length && empty(isFiltered ? "No waiting pod matches." : "No pod is waiting."),
      reasons.slice(0, LISTED_REASONS).map((each) => group(each, byReason.get(each.reason) ?? [], query)),
      more(reasons.length - LISTED_REASONS),
    ];
  },
});
