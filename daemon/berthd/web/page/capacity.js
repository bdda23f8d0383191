// Requested, used and batch capacity of one resource, for the cluster or for one node.

import { el } from "./dom.js";
import { UNITS, amount, percent, titleOf, withUnit } from "./format.js";
import { bar, card, quiet } from "./parts.js";

export function capacityCards(owner, usedNote = "") {
  return Object.entries(UNITS).map(([key, resource]) => {
    const { allocatable, requested, used, batchOffered, batchRequested } = owner[key];
    const line = (name, value, tone, absent, whole = allocatable) => [
      el("span", name),
      bar(value, whole, tone),
      value == null
        ? el("span.quiet.absent", absent)
        : [el("b.figure", amount(resource, value)), el("span.figure.quiet", percent(value, whole))],
    ];
    return card(
      titleOf(resource),
      `${withUnit(resource, allocatable)} allocatable`,
      el(
        ".gauges",
        line("Requested", requested, "requested"),
        line("Used", used, "used", "not measured"),
        line("Batch offered", batchOffered, "offered", "none"),
        line("Batch taken", batchRequested, "batch", "none", batchOffered),
      ),
      batchOffered != null && el("p.foot", "Batch taken is a share of what is offered; the rest are shares of allocatable."),
      usedNote && el("p.foot", quiet(usedNote)),
    );
  });
}
