// The queue tree, with each queue's use against its guarantee and its maximum.

import { el } from "./dom.js";
import { amount, amounts, counted, titleOf, withUnit } from "./format.js";
import { bar, card, empty, filter, legend, more, pill, quiet, title } from "./parts.js";

const INDENT_PX = 16;
const LISTED = 300;

function share(resource, { used, guaranteed, maximum }, whole) {
  const [inUse, guarantee, most] = [used[resource] ?? 0, guaranteed[resource], maximum[resource]];
  const marks = [[guarantee, "guarantee", "guaranteed"], [most, "maximum", "maximum"]].filter(([at]) => at != null);
  const limits = marks.map(([at, , name]) => `${amount(resource, at)} ${name}`).join(" · ");
  return el(
    ".share",
    el("p", el("span", quiet(titleOf(resource), " "), el("b", withUnit(resource, inUse))), quiet(limits)),
    bar(inUse, whole, "requested", marks),
  );
}

function row(queue, wholes) {
  const steps = queue.path.split(".");
  const limited = Object.keys({ ...queue.guaranteed, ...queue.maximum });
  const resources = [...new Set(["cpu", "memory", ...limited])];
  const waiting = queue.pendingPods > 0 && `${counted(queue.pendingPods, "pod")} waiting for ${amounts(queue.pending)}`;
  return el(
    "li.queue",
    el(
      `.label.${steps.length > 1 ? "child" : ""}`,
      { style: { paddingLeft: `${Math.max(0, steps.length - 2) * INDENT_PX}px` } },
      el("p", el("b", steps.at(-1)), " ", queue.belowGuarantee && waiting && pill("Below guarantee", "warn")),
      el("span.quiet", queue.path, queue.dynamic && " (dynamic)", waiting && el("p.warn-text", waiting)),
    ),
    el(".shares", resources.map((resource) => share(resource, queue, wholes.get(resource) ?? 0))),
  );
}

/** One scale for each resource, so that bars can be compared down the page. */
function wholesOf(items) {
  const wholes = new Map();
  for (const { used, guaranteed, maximum } of items) {
    for (const [resource, value] of [used, guaranteed, maximum].flatMap(Object.entries)) {
      wholes.set(resource, Math.max(wholes.get(resource) ?? 0, value));
    }
  }
  return wholes;
}

export const queues = () => ({
  name: "Queues",
  head: el(".head", title("Queues"), el(".controls", filter("path", "Path contains"))),
  load: (get) => get("queues"),
  draw({ items }, query) {
    if (!items.length) return empty("The policy names no queues file, so pods go by priority alone.");
    const chosen = items.filter(({ path }) => path.includes(query.path ?? ""));
    if (!chosen.length) return empty("No queue matches.");
    const wholes = wholesOf(chosen);
    const keys = legend([["requested", "requested by its pods"], ["guarantee", "guaranteed"], ["maximum", "maximum"]]);
    const rows = chosen.slice(0, LISTED).map((queue) => row(queue, wholes));
    return card(counted(chosen.length, "queue"), keys, el("ul", rows), more(chosen.length - LISTED));
  },
});
