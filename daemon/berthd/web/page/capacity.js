// Requested, used and batch capacity of one resource, for the cluster or for one node.

import { el } from "./dom.js";
import { UNITS, amount, number, percent, titleOf, withUnit } from "./format.js";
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

export function devicesCard(devices) {
  const line = ([name, { requested, allocatable }]) => [
    el("span.device", name),
    bar(requested, allocatable, "requested"),
    el("span.figure", el("b", number(requested)), quiet(` of ${number(allocatable)}`)),
    el("span.figure.quiet", percent(requested, allocatable)),
  ];
  const lines = Object.entries(devices).map(line);
  return lines.length > 0 && card("Devices requested", el("a", { href: "#/nodes?metric=devices" }, "By node"), el(".gauges", lines));
}
