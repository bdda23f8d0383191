// One pod: the answer first, then each node's verdict.

import { el } from "./dom.js";
import { age, amounts, counted, number, sentence, shortName } from "./format.js";
import { card, empty, eventTable, facts, joined, more, nodeLink, pill, podLink, quiet, table, title } from "./parts.js";
import { moveList } from "./timeline.js";
import { zoneAmount } from "./zones.js";

const LISTED_NODES = 5;
const LISTED_PODS = 20;
const TONES = { bound: "good", binding: "good", placeable: "good", finished: "" };

function details(answer) {
  const { gang } = answer;
  return facts([
    ["Node", answer.node && nodeLink(answer.node)],
    ["Requests", answer.scheduler && amounts(answer.requests)],
    ["Own CPUs", Object.entries(answer.cpusets).map(([container, cpus]) => `${container}: ${cpus}`).join("; ")],
    ["Priority", answer.scheduler && `${number(answer.priority)}, ${answer.qos}`],
    ["Queue", answer.queue],
    ["Gang", gang && `${gang.name}: ${gang.placed} placed and ${gang.pending} pending, of at least ${gang.minMember}`],
    ["Owner", answer.owner],
    ["Scheduler", answer.scheduler],
    ["Age", answer.createdAt && age(answer.createdAt)],
  ]);
}

function freeByZone({ zones }) {
  const free = (zone) => Object.entries(zone.free).map(([name, value]) => `${shortName(name)} ${zoneAmount(name, value)}`);
  return el(".chips", zones.map((zone) => el("code", `zone ${zone.id} free: ${free(zone).join(", ")}`)));
}

function refusalCard({ reason, count, nodes }) {
  const row = ({ node, figures, also, curable, numa }) => [
    nodeLink(node),
    curable ? pill("Eviction could help", "warn") : pill("Eviction would not help"),
    [figures, numa && freeByZone(numa), also.length > 0 && el("p.foot", `Also: ${also.join("; ")}`)],
  ];
  const rows = el(".even.verdicts", table(["Node", "Preemption", "*Figures"], nodes.map(row)));
  return card(sentence(reason), counted(count, "node"), rows, more(count - nodes.length));
}

function fitsCard({ fits, best, refused }) {
  const all = refused.reduce((sum, group) => sum + group.count, fits.length);
  const points = (scores) => Object.entries(scores).filter(([, value]) => value).map(([name, value]) => `${name} ${value}`);
  const row = (each) => [nodeLink(each.node), number(each.total, 1), quiet(points(each.points).join(", "))];
  return card(
    `Fits on ${number(fits.length)} of ${counted(all, "node")}`,
    "with nothing else placed",
    fits.length ? [table(["Node", ">Score", "*Of which"], best.map(row)), more(fits.length - best.length)] : empty("No node passes every filter."),
  );
}

function preemptionCard({ node, victims, spared, why }) {
  const row = (each) => [podLink(each.pod), nodeLink(each.node), each.why];
  return card(
    "Preemption",
    "",
    el("p", why ? `${sentence(why)}.` : ["On ", nodeLink(node), " it would evict ", joined(victims.map((each) => podLink(each.pod))), "."]),
    spared.length > 0 && table(["Spared", "Node", "*Why"], spared.slice(0, LISTED_PODS).map(row)),
    more(spared.length - LISTED_PODS),
  );
}

export const pod = (namespace, name) => ({
  name: `${namespace}/${name}`,
  load: (get) => get(["pods", namespace, name], { limit: LISTED_NODES }),
  draw(answer) {
    const tone = TONES[answer.state] ?? "warn";
    const isJudged = answer.fits.length > 0 || answer.refused.length > 0;
    const isWaiting = ["pending", "preempting", "placeable"].includes(answer.state);
    return [
      title([quiet(`${namespace} / `), name], pill(sentence(`${answer.state} `), tone)),
      el(`p.notice.verdict.${tone}`, `${sentence(answer.why)}.`),
      answer.state !== "gone" && el(isJudged ? ".pair" : "div", card("Pod", "", details(answer)), isJudged && fitsCard(answer)),
      answer.preemption && preemptionCard(answer.preemption),
      isWaiting && answer.refused.map(refusalCard),
      answer.rescheduling.length > 0 && card("Rescheduling", "", answer.rescheduling.map((line) => el("p", line))),
      answer.moves.length > 0 && card("Moves", "", moveList(answer.moves)),
      answer.events.length > 0 && card("Events", "", eventTable(answer.events, false)),
    ];
  },
});
