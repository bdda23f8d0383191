// Preemptions, moves and relief's evictions, newest first.

import { el } from "./dom.js";
import { counted } from "./format.js";
import { card, choice, empty, filter, joined, nodeLink, pill, podLink, time, title } from "./parts.js";

const LISTED = 100;
const PHASE_TONES = { Succeeded: "good", Misplaced: "warn", Failed: "bad" };

function preemption({ at, pod, node, queue, victims, reasons, dryRun }) {
  const what = [podLink(pod), dryRun ? " would preempt " : " preempted ", counted(victims.length, "pod"), " on ", nodeLink(node)];
  const byReason = [...Map.groupBy(victims, (victim) => reasons[victim])];
  const lines = byReason.map(([why, pods]) => [pods.length === 1 ? "Victim: " : "Victims: ", joined(pods.map(podLink)), why ? `, because ${why}. ` : ". "]);
  const detail = [lines, queue && `For the queue ${queue}.`];
  return { at, kind: "preemption", what: [what, dryRun && [" ", pill("Dry run")]], detail };
}

function move({ startedAt, pod, from, to, phase, policy, reason, message, replacement, landedOn }) {
  const what = ["Move of ", podLink(pod), " from ", nodeLink(from), " to ", nodeLink(to), " ", pill(phase, PHASE_TONES[phase])];
  const landing = replacement && [" Replaced by ", podLink(replacement), landedOn && [" on ", nodeLink(landedOn)], "."];
  const said = [`Policy ${policy}: ${reason}`, phase !== "Succeeded" && message].filter(Boolean).map((text) => `${text}.`);
  return { at: startedAt, kind: "move", what, detail: [said.join(" "), landing] };
}

function relieved({ at, pod, node, reason, why, dryRun }) {
  const what = [dryRun ? "Relief would evict " : "Relief evicted ", podLink(pod), " from ", nodeLink(node), " ", pill(reason, "warn")];
  return { at, kind: "relief", what: [what, dryRun && [" ", pill("Dry run")]], detail: `On that node, ${why}.` };
}

export async function loadDisruptions(get, limit, namespace) {
  const { preemptions, moves, relief } = await get("timeline", { limit, namespace });
  return [...preemptions.map(preemption), ...moves.map(move), ...relief.map(relieved)].sort((a, b) => Date.parse(b.at) - Date.parse(a.at));
}

export const preemptionList = (preemptions) => disruptions(preemptions.map(preemption));
export const moveList = (moves) => disruptions(moves.map(move));

export function disruptions(entries, isFiltered = false) {
  if (!entries.length) return empty(isFiltered ? "Nothing matches." : "No preemption, move or relief is on record.");
  const item = ({ at, kind, what, detail }) => el(`li.${kind}`, time(at), el("div", el("p", what), el("p.quiet", detail)));
  return el("ol.timeline", entries.map(item));
}

export const timeline = () => ({
  name: "Timeline",
  head: el(
    ".head",
    title("Preemptions, moves and relief"),
    el(".controls", choice("kind", "Kind", [["", "All"], ["preemption", "Preemptions"], ["move", "Moves"], ["relief", "Relief"]]), filter("namespace", "Namespace")),
  ),
  load: (get, query) => loadDisruptions(get, LISTED, query.namespace),
  draw(entries, query) {
    const chosen = entries.filter(({ kind }) => !query.kind || kind === query.kind).slice(0, LISTED);
    return card("Newest first", chosen.length === LISTED && `the last ${LISTED}`, disruptions(chosen, Boolean(query.kind || query.namespace)));
  },
});
