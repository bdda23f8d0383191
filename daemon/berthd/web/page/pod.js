// One pod: the answer first, then each node's verdict.

import { el } from "./dom.js";
import { age, amounts, clauses, counted, number, sentence, shortName } from "./format.js";
import { card, eventTable, facts, joined, more, nodeLink, pill, podLink, quiet, table, title } from "./parts.js";
import { podGroupLink } from "./podgroups.js";
import { moveList, preemptionList } from "./timeline.js";
import { zoneAmount } from "./zones.js";

const LISTED_NODES = 5;
const LISTED_PODS = 20;
const LISTED_WHEN_OPENED = 1000;
const OPEN = { all: "1" };
const TONES = { bound: "good", binding: "good", placeable: "good", finished: "" };

function verdict(why, tone) {
  const [headline, ...causes] = clauses(why);
  const list = causes.length > 0 && el("ul", causes.map((cause) => el("li", cause)));
  return el(`.notice.verdict.${tone}`, el("p", `${sentence(headline)}.`), list);
}

function details(answer) {
  const { gang } = answer;
  return facts([
    ["Node", answer.node && nodeLink(answer.node)],
    ["Requests", answer.scheduler && amounts(answer.requests)],
    ["Own CPUs", Object.entries(answer.cpusets).map(([container, cpus]) => `${container}: ${cpus}`).join("; ")],
    ["Priority", answer.scheduler && `${number(answer.priority)}, ${answer.qos}`],
    ["Queue", answer.queue],
    ["Gang", gang && [podGroupLink(gang.name), `: ${gang.placed} placed and ${gang.pending} pending, of at least ${gang.minMember}`]],
    ["Owner", answer.owner],
    ["Scheduler", answer.scheduler],
    ["Age", answer.createdAt && age(answer.createdAt)],
  ]);
}

function freeByZone({ zones }) {
  const free = (zone) => Object.entries(zone.free).map(([name, value]) => `${shortName(name)} ${zoneAmount(name, value)}`);
  return el(".chips", zones.map((zone) => el("code", `zone ${zone.id} free: ${free(zone).join(", ")}`)));
}

function refusalCard({ reason, count, nodes }, isOpen) {
  const row = ({ node, figures, also, curable, numa }) => [
    nodeLink(node),
    curable ? pill("Eviction could help", "warn") : pill("Eviction would not help"),
    [figures, numa && freeByZone(numa), also.length > 0 && el("p.foot", `Also: ${also.join("; ")}`)],
  ];
  const rows = el(".even.verdicts", table(["Node", "Preemption", "*Figures"], nodes.map(row)));
  return card(sentence(reason), counted(count, "node"), rows, more(count - nodes.length, !isOpen && OPEN));
}

function fitsCard({ fits, best, refused, gang, state }, isOpen) {
  const all = refused.reduce((sum, group) => sum + group.count, fits.length);
  const points = (scores) => Object.entries(scores).filter(([, value]) => value).map(([name, value]) => `${name} ${number(value, 1)}`);
  const row = (each) => [nodeLink(each.node), number(each.total, 1), [quiet(points(each.points).join(", ")), each.lastResort && [" ", pill("Last resort: just emptied")]]];
  const others = fits.filter((name) => !best.some(({ node }) => node === name));
  const listed = isOpen ? others.slice(0, LISTED_WHEN_OPENED) : [];
  const waitsWithGang = gang && state === "pending";
  return card(
    `${waitsWithGang ? "Alone, it would fit" : "Fits"} on ${number(fits.length)} of ${counted(all, "node")}`,
    "with nothing else placed",
    waitsWithGang && el("p", "Its gang is placed whole or not at all, so the verdict above also counts the room that the other members take."),
    table(["Node", ">Score", "*Of which"], best.map(row)),
    listed.length > 0 && el("p", "Also on ", joined(listed.map(nodeLink)), "."),
    more(others.length - listed.length, !isOpen && OPEN),
  );
}

function preemptionCard({ node, victims, spared, why }, isOpen) {
  const listed = isOpen ? LISTED_WHEN_OPENED : LISTED_PODS;
  const row = (each) => [podLink(each.pod), nodeLink(each.node), each.why];
  return card(
    "Preemption",
    "",
    el("p", why ? `${sentence(why)}.` : ["On ", nodeLink(node), " it would evict ", joined(victims.map((each) => podLink(each.pod))), "."]),
    spared.length > 0 && table(["Spared", "Node", "*Why"], spared.slice(0, listed).map(row)),
    more(spared.length - listed, !isOpen && OPEN),
  );
}

export const pod = (namespace, name) => ({
  name: `${namespace}/${name}`,
  link: podLink,
  load: (get, { all }) => get(["pods", namespace, name], { limit: all ? LISTED_WHEN_OPENED : LISTED_NODES }),
  draw(answer, { all: isOpen }) {
    const tone = TONES[answer.state] ?? "warn";
    const summaries = [
      answer.state !== "gone" && card("Pod", "", details(answer)),
      answer.fits.length > 0 && fitsCard(answer, isOpen),
      answer.preemption && preemptionCard(answer.preemption, isOpen),
    ].filter(Boolean);
    const isWaiting = ["pending", "preempting", "placeable"].includes(answer.state);
    return [
      title([quiet(`${namespace} / `), name], pill(sentence(answer.state), tone)),
      verdict(answer.why, tone),
      isWaiting && answer.refused.map((group) => refusalCard(group, isOpen)),
      summaries.length > 1 ? [el(".pair", summaries.slice(0, 2)), summaries.slice(2)] : summaries,
      answer.rescheduling.length > 0 && card("Rescheduling", "", answer.rescheduling.map((line) => el("p", line))),
      answer.preemptions.length > 0 && card("Preempted for it", "", preemptionList(answer.preemptions)),
      answer.moves.length > 0 && card("Moves", "", moveList(answer.moves)),
      answer.events.length > 0 && card("Events", "", eventTable(answer.events, false)),
    ];
  },
});
