// One queue: how its share comes about, what it lends or borrows, and who would be reclaimed first.

import { el } from "./dom.js";
import { ABSENT, amount, counted, number, sentence, titleOf, withUnit } from "./format.js";
import { card, more, nodeLink, podLink, quiet, table, title } from "./parts.js";
import { queueLink, statePill, waitingLink } from "./queues.js";

const LOANS_LISTED = 50;
const FIGURES = { used: "Used", demand: "Demand", share: "Share", pool: "Of", guaranteed: "Guarantee", maximum: "Maximum", ceiling: "Ceiling", pastUse: "Past use" };

/** A queue has one weight or, in Koordinator, an amount for each resource. */
function shares(resources, queueWeight) {
  const shown = Object.keys(FIGURES).filter((key) => resources.some((share) => share[key] != null));
  const weighted = resources.some(({ weight }) => weight != null);
  const rows = resources.map((share) => [
    titleOf(share.resource),
    ...shown.map((key) => amount(share.resource, share[key])),
    ...(weighted ? [queueWeight ?? amount(share.resource, share.weight)] : []),
    sentence(share.why),
  ]);
  return table(["Resource", ...shown.map((key) => `>${FIGURES[key]}`), ...(weighted ? [">Weight"] : []), "*The share is"], rows);
}

function victims(pods) {
  const rows = pods.map(({ pod, node, queue, priority }) => [podLink(pod), nodeLink(node), queue ? queueLink(queue) : ABSENT, number(priority)]);
  return table(["Pod", "Node", "Queue", ">Priority"], rows);
}

function loanRow({ resource, amount: lent, lender, borrower }) {
  return [titleOf(resource), withUnit(resource, lent), queueLink(lender), queueLink(borrower)];
}

function nextInTurn(pod, preemption) {
  const outcome = preemption.victims.length ? [" would preempt for room on ", nodeLink(preemption.node)] : ` preempts nobody: ${preemption.why}`;
  return card("Next in turn", "", el("p", podLink(pod), outcome, "."), preemption.victims.length > 0 && victims(preemption.victims));
}

export const queue = (path) => ({
  name: path,
  link: queueLink,
  load: (get) => get(["queues", path]),
  draw({ queue: report, rules, resources, loans, firstVictims, nextPod, preemption }) {
    const pods = [`${counted(report.used.pods ?? 0, "pod")} placed, `, waitingLink(report.path, `${number(report.pendingPods)} pending`)];
    return [
      title(report.path, statePill(report), quiet(pods)),
      card("Share", "", shares(resources, report.weight), rules.length > 0 && el("p.foot", rules.join(" "))),
      loans.length > 0 &&
        card("Loans", "", table(["Resource", ">Amount", "Lent by", "To"], loans.slice(0, LOANS_LISTED).map(loanRow)), more(loans.length - LOANS_LISTED)),
      firstVictims.length > 0 && card("Reclaimed first", "unless the room is needed on another node", victims(firstVictims)),
      preemption && nextInTurn(nextPod, preemption),
    ];
  },
});
