// One node: its capacity, why its batch figures are what they are, its zones and its pods.

import { capacityCards } from "./capacity.js";
import { el } from "./dom.js";
import { forecastCard } from "./forecast.js";
import { ABSENT, UNITS, age, amount, amounts, counted, number, sentence, titleOf } from "./format.js";
import { statusPill } from "./nodes.js";
import { card, empty, eventTable, facts, nodeLink, pill, podLink, quiet, table, title } from "./parts.js";
import { waterfall } from "./waterfall.js";
import { zonesCard } from "./zones.js";

function batchSection({ batch, summary }) {
  const warnings = batch.warnings.map((warning) => el("p.notice.warn", sentence(warning)));
  if (batch.degraded) {
    const tone = summary.batch === "not-enabled" ? "" : "warn";
    return [el(`p.notice.${tone}`, `This node offers no batch capacity: ${batch.why}.`), warnings];
  }
  return [warnings, el(".pair", Object.entries(UNITS).map(([key, resource]) => waterfall(resource, batch[key])))];
}

function podRow({ pod, state, qos, priority, batch, requests, used, cpusets }) {
  const asked = (resource) => amount(resource, requests[resource] ?? requests[`kubernetes.io/batch-${resource}`]);
  return [
    podLink(pod),
    pill(state, state === "Running" ? "" : "warn"),
    batch ? pill("Batch", "batch") : qos,
    number(priority),
    asked("cpu"),
    amount("cpu", used.cpu),
    asked("memory"),
    amount("memory", used.memory),
    Object.values(cpusets).join("; ") || ABSENT,
  ];
}

function deviceRow({ device, driver, numaZone, pcieRoot, holders, problem }) {
  const held = holders.map(({ claim, pods, consumed }) => {
    const share = Object.entries(consumed).map(([name, quantity]) => `${name} ${quantity}`);
    const users = pods.length ? pods.map((pod) => [podLink(pod), " "]) : `claim ${claim} `;
    return el("div", users, share.length > 0 && quiet(share.join(", ")));
  });
  return [device, driver, numaZone == null ? ABSENT : number(numaZone), pcieRoot ?? ABSENT, el("div", held.length ? held : quiet("nobody "), problem && pill(problem, "warn"))];
}

function details({ resources, labels, taints, batch, topology, usageReportedAt }) {
  const chips = (texts) => texts.length > 0 && el(".chips", texts.map((text) => el("code", text)));
  const others = Object.entries(resources).filter(([name]) => !["cpu", "memory"].includes(name) && !name.includes("/batch-"));
  return facts([
    ["Usage report", usageReportedAt ? `${age(usageReportedAt)} old` : quiet("none")],
    ["Topology report", !topology && quiet("none, so NUMA zones are not checked")],
    ["On the Node object", Object.keys(batch.onNode).length > 0 && amounts(batch.onNode)],
    ["Batch settings from", batch.layers.join(", ")],
    ...others.map(([name, room]) => [titleOf(name), `${amount(name, room.requested)} of ${amount(name, room.allocatable)} requested`]),
    ["Taints", chips(taints)],
    ["Labels", chips(Object.entries(labels).map(([name, value]) => `${name}=${value}`))],
  ]);
}

export const node = (name) => ({
  name,
  link: nodeLink,
  load: (get) => get(["nodes", name]),
  draw(answer) {
    const headers = ["Pod", "State", "Class", ">Priority", ">CPU requested", ">CPU used", ">Memory requested", ">Memory used", "Own CPUs"];
    return [
      title([el("a.quiet", { href: "#/nodes" }, "Nodes"), quiet(" / "), name], statusPill(answer.summary)),
      el(".pair", capacityCards(answer.summary)),
      batchSection(answer),
      answer.batch.forecasts.length > 0 && el(".pair", answer.batch.forecasts.map(forecastCard)),
      zonesCard(answer.topology, answer.batch.zones),
      answer.devices.length > 0 &&
        card("Devices", counted(answer.devices.length, "device"), table(["Device", "Driver", ">NUMA zone", "PCIe root", "Held by"], answer.devices.map(deviceRow))),
      card("Pods", counted(answer.pods.length, "pod"), answer.pods.length ? table(headers, answer.pods.map(podRow)) : empty("None.")),
      card("Details", "", details(answer)),
      answer.events.length > 0 && card("Events", "", eventTable(answer.events, false)),
    ];
  },
});
