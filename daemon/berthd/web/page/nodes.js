// All nodes as a heat map, and the highest of them as a table.

import { el, show } from "./dom.js";
import { ABSENT, amount, counted, number, percent } from "./format.js";
import { HeatMap } from "./heatmap.js";
import { card, choice, empty, facts, filter, legend, nodeLink, pill, quiet, table, title } from "./parts.js";

const LISTED = 50;
const METRICS = new Map([
  ["cpu-requested", ["CPU requested", "cpuMilli", "requested"]],
  ["cpu-used", ["CPU used", "cpuMilli", "used"]],
  ["batch-cpu", ["Batch CPU offered", "cpuMilli", "batchOffered"]],
  ["memory-requested", ["Memory requested", "memoryBytes", "requested"]],
  ["memory-used", ["Memory used", "memoryBytes", "used"]],
  ["batch-memory", ["Batch memory offered", "memoryBytes", "batchOffered"]],
  ["devices", ["Devices requested", "allDevices", "requested"]],
]);
const ORDERS = [["name", "Name"], ["highest", "Highest first"], ["lowest", "Lowest first"]];
const SCALE = ["0–20%", "20–40%", "40–60%", "60–80%", "80–100%", "full"];

export const statusPill = ({ status }) => pill(status, { Ready: "good", NotReady: "bad", Cordoned: "warn" }[status]);

function batchOf(node, key, resource) {
  const { batchOffered, batchRequested } = node[key];
  if (batchOffered == null) return quiet(node.batch === "offered" ? "not yet" : node.batch.replaceAll("-", " "));
  return `${amount(resource, batchRequested)} of ${amount(resource, batchOffered)}`;
}

const devicesOf = (node) =>
  Object.entries(node.devices ?? {}).map(([name, room]) => `${name} ${number(room.requested)}/${number(room.allocatable)}`).join(", ");

function allDevices(node) {
  const sum = (field) => Object.values(node.devices ?? {}).reduce((total, room) => total + room[field], 0);
  return { requested: sum("requested"), allocatable: sum("allocatable") };
}

function describe(node) {
  const load = (resource, { allocatable, requested, used }) =>
    `${amount(resource, allocatable)}: ${percent(requested, allocatable)} requested` +
    (used == null ? "" : `, ${percent(used, allocatable)} used`);
  return [
    el("p", el("b", node.name), " ", statusPill(node)),
    facts([
      ["CPU", load("cpu", node.cpuMilli)],
      ["Memory", load("memory", node.memoryBytes)],
      ["Batch CPU", batchOf(node, "cpuMilli", "cpu")],
      ["Devices", devicesOf(node)],
      ["Pods", number(node.pods)],
    ]),
  ];
}

function row({ node }) {
  const shares = ({ allocatable, requested, used }) => [percent(requested, allocatable), percent(used, allocatable)];
  return [
    nodeLink(node.name),
    statusPill(node),
    number(node.pods),
    ...shares(node.cpuMilli),
    ...shares(node.memoryBytes),
    batchOf(node, "cpuMilli", "cpu"),
    batchOf(node, "memoryBytes", "memory"),
    devicesOf(node) || ABSENT,
  ];
}

function grouped(cells, label) {
  if (!label) return [["", cells]];
  const groups = [...Map.groupBy(cells, (cell) => cell.node.group ?? "")].sort(([a], [b]) => a.localeCompare(b));
  // A label such as the host name would make a row of every node.
  if (groups.length > 100) return [[`${label} has ${number(groups.length)} values, too many to group by`, cells]];
  return groups.map(([value, members]) => [`${value || `no ${label}`} · ${counted(members.length, "node")}`, members]);
}

export function nodes() {
  const [map, summary] = [new HeatMap(), el("span")];
  const keys = [...SCALE.map((text, level) => [`heat-${level}`, text]), ["no-data", "no data"], ["flag", "not ready, or cordoned"]];
  const controls = el(
    ".controls",
    choice("metric", "Colour by", [...METRICS].map(([key, [name]]) => [key, name])),
    choice("order", "Order", ORDERS),
    filter("name", "Name contains"),
    filter("selector", "Labels", "pool=general"),
    filter("group", "Group by label", "pool"),
  );
  return {
    name: "Nodes",
    head: el(".head", title("Nodes"), controls, el(".drawn", card("Share of allocatable", summary, map, legend(keys)))),
    load: (get, query) => get("nodes", { labelSelector: query.selector, groupBy: query.group }),
    draw({ items }, query) {
      const [name, key, field] = METRICS.get(query.metric) ?? METRICS.get("cpu-requested");
      const cells = items
        .filter((node) => node.name.includes(query.name ?? ""))
        .map((node) => {
          const { [field]: part, allocatable } = key === "allDevices" ? allDevices(node) : node[key];
          return { node, share: part == null || !allocatable ? null : part / allocatable, text: percent(part, allocatable) };
        });
      const sign = query.order === "lowest" ? 1 : -1;
      const ranked = cells.toSorted((a, b) => sign * ((a.share ?? -1) - (b.share ?? -1)));
      const ordered = ["highest", "lowest"].includes(query.order) ? ranked : cells;
      map.update(grouped(ordered, query.group), describe, `${name} on ${counted(cells.length, "node")}`);
      show(summary, `${name} · ${counted(cells.length, "node")}`);
      if (!cells.length) return empty(query.name || query.selector ? "No node matches." : "The cluster has no nodes.");
      const headers = ["Node", "Status", ">Pods", ">CPU requested", ">CPU used", ">Memory requested", ">Memory used"];
      const isCut = cells.length > LISTED;
      return card(
        isCut ? `The ${LISTED} ${sign > 0 ? "lowest" : "highest"}` : "Figures",
        isCut && name,
        table([...headers, ">Batch CPU taken", ">Batch memory taken", "Devices"], (isCut ? ranked : ordered).slice(0, LISTED).map(row)),
      );
    },
  };
}
