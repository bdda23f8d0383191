// A node's NUMA zones, with each CPU coloured by its owner.

import { el } from "./dom.js";
import { amount, number, sentence, titleOf } from "./format.js";
import { card, facts, joined, podLink, quiet } from "./parts.js";

const OWNER_COLOURS = 8;
const NOT_PODS = new Map([["free", "free"], ["reserved", "reserved"], ["unknown", "held by an unknown pod"]]);

export const zoneAmount = (resource, value) => (resource === "cpu" ? number(value) : amount(resource, value));

function idsOf(cpuset) {
  return cpuset.split(",").flatMap((range) => {
    const [first, last = first] = range.split("-").map(Number);
    return Array.from({ length: last - first + 1 }, (_, offset) => first + offset);
  });
}

function zone({ id, cpuOwners, cores, resources, memoryGroup }, colourOf, batch) {
  const cpu = (owner, id = "") => el(`span.cpu.${colourOf(owner)}`, { title: owner }, id);
  const owners = new Map(cpuOwners.flatMap(({ owner, cpus }) => (cpus ? idsOf(cpus).map((id) => [id, owner]) : [])));
  const grid = cores.length
    ? cores.map((threads) => el(".core", threads.map((id) => cpu(owners.get(id) ?? "free", id))))
    : cpuOwners.flatMap(({ owner, count }) => Array.from({ length: count }, () => el(".core", cpu(owner))));
  const key = ({ owner, count, cpus, reported }) =>
    el(
      "li",
      el(`i.cpu.${colourOf(owner)}`),
      el("span", NOT_PODS.get(owner) ?? podLink(owner), !reported && quiet(" (predicted)")),
      el("span.quiet", cpus ? `${cpus} (${count})` : count),
    );
  const room = Object.entries(resources).map(([name, { free, allocatable }]) => [
    titleOf(name),
    `${zoneAmount(name, free)} of ${zoneAmount(name, allocatable)} free`,
  ]);
  const offer = batch && `cpu ${amount("cpu", batch.cpuMilli.amount)}, memory ${amount("memory", batch.memoryBytes.amount)}`;
  return el(
    "section.zone",
    el("h3", `Zone ${id}`),
    el(".cores", { "aria-hidden": "true" }, grid),
    el("ul.owners", cpuOwners.map(key)),
    facts([...room, ["Memory group", memoryGroup.length > 0 && memoryGroup.join(", ")], ["Batch", offer]]),
  );
}

export function zonesCard(topology, batchZones) {
  if (!topology) return null;
  if (topology.problem) return card("NUMA zones", "", el("p.notice.warn", `No aligned pod goes here: ${topology.problem}.`));
  const pods = [...new Set(topology.zones.flatMap((each) => each.cpuOwners.map(({ owner }) => owner)))];
  const named = pods.filter((owner) => !NOT_PODS.has(owner)).sort();
  const colourOf = (owner) => (NOT_PODS.has(owner) ? owner : `owner-${named.indexOf(owner) % OWNER_COLOURS}`);
  const settings = [topology.policy, `${topology.scope} scope`, ...topology.options].join(" · ");
  const links = (keys) => keys.length > 0 && joined(keys.map(podLink));
  return card(
    "NUMA zones",
    settings,
    topology.unmodelledOptions.length > 0 &&
      el("p.notice.warn", sentence(`predictions are uncertain: berthd does not model ${topology.unmodelledOptions.join(", ")}.`)),
    el(".zones", topology.zones.map((each) => zone(each, colourOf, batchZones[`node-${each.id}`]))),
    facts([
      ["Reports", topology.reports.join(", ")],
      ["Not reported yet", links(topology.unreportedPods)],
      ["Held for", links(topology.heldFor)],
    ]),
  );
}
