// The queue tree, with each queue's use against its guarantee and its maximum.

import { el } from "./dom.js";
import { amount, amounts, counted, percent, titleOf, withUnit } from "./format.js";
import { bar, card, empty, filter, legend, more, pill, quiet, title } from "./parts.js";

const INDENT_PX = 16;
const LISTED = 300;
const HEADROOM = 1.25;

function share(resource, { used, guaranteed, maximum }, ofAll) {
  const [inUse, guarantee, most] = [used[resource] ?? 0, guaranteed[resource], maximum[resource]];
  const marks = [[guarantee, "guarantee", "guaranteed"], [most, "maximum", "maximum"]].filter(([at]) => at != null);
  const limits = marks.map(([at, , name]) => `${amount(resource, at)} ${name}`).join(" · ");
  // A queue with limits is drawn against them; one without, against all queues together.
  const scale = marks.length ? Math.max(inUse, ...marks.map(([at]) => at)) * (most == null ? HEADROOM : 1) : ofAll;
  const note = limits || (ofAll > 0 && `${percent(inUse, ofAll)} of all in use`);
  return el(
    ".share",
    el("p", el("span", quiet(titleOf(resource), " "), el("b", withUnit(resource, inUse))), quiet(note)),
    bar(inUse, scale, marks.length ? "requested" : "unlimited", marks),
  );
}

function row(queue, root) {
  const steps = queue.path.split(".");
  const limited = Object.keys({ ...queue.guaranteed, ...queue.maximum });
  const resources = [...new Set(["cpu", "memory", ...limited])];
  const { pods, ...asked } = queue.pending;
  const waiting = pods > 0 && `${counted(pods, "pod")} waiting` + (queue.leaf ? ` for ${amounts(asked)}` : "");
  return el(
    "li.queue",
    el(
      `.label.${steps.length > 1 ? "child" : ""}`,
      { style: { paddingLeft: `${Math.max(0, steps.length - 2) * INDENT_PX}px` } },
      el("p", el("b", steps.at(-1)), " ", queue.belowGuarantee && waiting && pill("Below guarantee", "warn")),
      el("span.quiet", steps.length > 1 && queue.path, queue.dynamic && " (dynamic)", waiting && el("p.warn-text", waiting)),
    ),
    el(".shares", resources.map((resource) => share(resource, queue, root.used[resource] ?? 0))),
  );
}

export const queues = () => ({
  name: "Queues",
  head: el(".head", title("Queues"), el(".controls", filter("path", "Path contains"))),
  load: (get) => get("queues"),
  draw({ items }, query) {
    if (!items.length) return empty("The policy names no queues file, so pods go by priority alone.");
    const chosen = items.filter(({ path }) => path.includes(query.path ?? ""));
    if (!chosen.length) return empty("No queue matches.");
    const keys = legend([["requested", "requested by its pods"], ["guarantee", "guaranteed"], ["maximum", "maximum"]]);
    const rows = chosen.slice(0, LISTED).map((queue) => row(queue, items[0]));
    return card(counted(chosen.length, "queue"), keys, el("ul", rows), more(chosen.length - LISTED));
  },
});
