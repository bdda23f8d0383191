// The queue tree, with each queue's use against its share, its guarantee and its maximum.

import { urlOf } from "./address.js";
import { el } from "./dom.js";
import { amount, amounts, counted, percent, sentence, titleOf, withUnit } from "./format.js";
import { bar, card, empty, filter, legend, more, pill, quiet, title } from "./parts.js";

const INDENT_PX = 16;
const LISTED = 300;
const HEADROOM = 1.25;

export const queueLink = (path, text = path) => el("a.name", { href: urlOf(["queues", path]) }, text);
export const waitingLink = (queue, text) => el("a", { href: urlOf(["pending"], { queue }) }, text);
export const statePill = ({ state }) => state && pill(sentence(state), state === "above share" ? "" : "warn");

function share(resource, { used, guaranteed, maximum, demand, share: shares }, ofAll) {
  const [inUse, guarantee, most] = [used[resource] ?? 0, guaranteed[resource], maximum[resource]];
  const [wanted, entitled] = [demand[resource] ?? 0, shares[resource] === guarantee || !(shares[resource] || demand[resource]) ? null : shares[resource]];
  const marks = [[entitled, "entitled", "share"], [guarantee, "guarantee", "guaranteed"], [most, "maximum", "maximum"]].filter(([at]) => at != null);
  const limits = marks.map(([at, , name]) => `${amount(resource, at)} ${name}`).join(" · ");
  // A queue with limits is drawn against them; one without, against all queues together.
  const scale = marks.length ? Math.max(inUse, ...marks.map(([at]) => at)) * (most == null ? HEADROOM : 1) : ofAll;
  const note = limits || (ofAll > 0 && `${percent(inUse, ofAll)} of all in use`);
  const gap = guarantee != null && inUse !== guarantee && `${withUnit(resource, Math.abs(inUse - guarantee))} ${inUse > guarantee ? "over" : "under"} its guarantee`;
  const unmet = wanted > inUse && quiet(` of ${amount(resource, wanted)} wanted`);
  return el(
    ".share",
    el("p", el("span", quiet(titleOf(resource), " "), el("b", withUnit(resource, inUse)), unmet), quiet(note)),
    bar(inUse, scale, marks.length ? "requested" : "unlimited", marks),
    gap && el("p.foot", gap),
  );
}

function row(queue, root) {
  const steps = queue.path.split(".");
  const limited = Object.keys({ ...queue.guaranteed, ...queue.maximum });
  const devices = Object.keys(queue.demand).filter((resource) => resource.includes("/"));
  const resources = [...new Set(["cpu", "memory", ...limited, ...devices])];
  const { pods, ...asked } = queue.pending;
  const waiting = pods > 0 && `${counted(pods, "pod")} waiting` + (queue.leaf ? ` for ${amounts(asked)}` : "");
  return el(
    "li.queue",
    el(
      `.label.${steps.length > 1 ? "child" : ""}`,
      { style: { paddingLeft: `${Math.max(0, steps.length - 2) * INDENT_PX}px` } },
      el("p", el("b", queueLink(queue.path, steps.at(-1))), " ", statePill(queue)),
      el("span.quiet", steps.length > 1 && queue.path, queue.dynamic && " (dynamic)", queue.weight != null && ` · weight ${queue.weight}`, waiting && el("p", waitingLink(queue.path, waiting))),
    ),
    el(".shares", resources.map((resource) => share(resource, queue, root.used[resource] ?? 0))),
  );
}

export const queues = () => ({
  name: "Queues",
  head: el(".head", title("Queues"), el(".controls", filter("path", "Path contains"))),
  load: (get) => get("queues"),
  draw({ items }, query) {
    if (!items.length) return empty("The policy names no queues, so pods go by priority alone.");
    const chosen = items.filter(({ path }) => path.includes(query.path ?? ""));
    if (!chosen.length) return empty("No queue matches.");
    const keys = legend([["requested", "requested by its pods"], ["entitled", "share"], ["guarantee", "guaranteed"], ["maximum", "maximum"]]);
    const rows = chosen.slice(0, LISTED).map((queue) => row(queue, items[0]));
    return card(counted(chosen.length, "queue"), keys, el("ul", rows), more(chosen.length - LISTED));
  },
});
