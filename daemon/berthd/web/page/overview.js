// Problems first, then who leads, the policy, and the cluster's capacity.

import { urlOf } from "./address.js";
import { capacityCards, devicesCard } from "./capacity.js";
import { el } from "./dom.js";
import { age, counted, number, sentence } from "./format.js";
import { card, empty, facts, more, pill, title } from "./parts.js";
import { disruptions, loadDisruptions } from "./timeline.js";

const LISTED = 5;
const LISTED_PROBLEMS = 8;

function tile(name, figure, note, href, tone = "") {
  return el("a.tile", { href }, el("span.quiet", name), el(`strong.${tone}`, number(figure)), el("span.quiet", note));
}

function problems(status) {
  const all = [...status.problems, ...(status.policy.warnings ?? [])];
  if (!all.length) return null;
  const list = el("ul", all.slice(0, LISTED_PROBLEMS).map((each) => el("li", sentence(each))));
  return el("section.notice.warn", el("h2", counted(all.length, "problem")), list, more(all.length - LISTED_PROBLEMS));
}

function role(status) {
  if (!status.ready) return pill("Starting", "warn");
  return [
    status.dryRun ? pill("Dry run", "warn") : status.leader ? pill("Leader", "good") : pill("Standby"),
    status.cluster === "embedded" && pill("Simulated cluster"),
  ];
}

function daemon(status) {
  const { policy, election, reload, batch, relief, rescheduling } = status;
  const onOrOff = (isOn) => (isOn ? "on" : "off");
  return facts([
    ["Leader", status.dryRun ? "none: a dry run writes nothing" : election?.holder || (status.leader ? "this daemon" : "none")],
    ["Lease", election?.lease],
    ["Policy", policy.path ? el("code", policy.path) : "the defaults"],
    ["Reloaded", reload?.triedAt && `${age(reload.triedAt)} ago${reload.error ? ", in vain" : ""}`],
    ["Batch capacity", batch && onOrOff(batch.enabled) + (relief ? `; pressure relief ${onOrOff(relief.enabled)}` : "")],
    ["Rescheduling", rescheduling?.policies.map(({ name, strategy }) => `${name} (${strategy})`).join(", ") || "off"],
    ["Version", `${status.version}, up ${age(status.startedAt)}`],
  ]);
}

function reasons(pending) {
  const groups = pending.groups.length > 0 && el("p", el("a", { href: "#/pending" }, `${counted(pending.groups.length, "PodGroup")} with no pods`));
  if (!pending.total) return groups || empty("No pod is waiting.");
  const row = ({ reason, count, oldest }) =>
    el("li", el("b.count", number(count)), el("a", { href: urlOf(["pending"], { like: oldest }) }, sentence(reason)));
  return [el("ul.reasons", pending.reasons.slice(0, LISTED).map(row)), more(pending.reasons.length - LISTED), groups];
}

function tiles(totals, pending) {
  const unwell = Object.entries(totals.byStatus).filter(([status]) => status !== "Ready");
  const nodeNote = unwell.map(([status, count]) => `${number(count)} ${status.replace("Not", "not ").toLowerCase()}`).join(", ") || "all ready";
  const offering = totals.byBatch.offered ?? 0;
  const silent = totals.nodes - offering - (totals.byBatch["not-enabled"] ?? 0);
  const batchNote = silent ? `${number(silent)} without a usable report` : offering ? "all reports fresh" : "not enabled";
  const pendingNote = pending.total ? counted(pending.reasons.length, "reason") : pending.groups.length ? `${counted(pending.groups.length, "PodGroup")} with no pods` : "nothing waits";
  return el(
    ".tiles",
    tile("Nodes", totals.nodes, totals.nodes ? nodeNote : "none yet", "#/nodes"),
    tile("Pods on nodes", totals.pods, "of every scheduler", "#/nodes"),
    tile("Pending pods", pending.total, pendingNote, "#/pending", pending.total ? "warn-text" : ""),
    tile("Batch nodes", offering, batchNote, "#/nodes?metric=batch-cpu"),
  );
}

export const overview = () => ({
  name: "Overview",
  async load(get) {
    const status = await get("status");
    if (!status.ready) return [status];
    return Promise.all([status, get("totals"), get("pending", { limit: 0 }), loadDisruptions(get, LISTED)]);
  },
  draw([status, totals, pending, recent]) {
    const head = [title("Overview", role(status)), problems(status)];
    if (!totals) return [head, card("Daemon", "", daemon(status))];
    const partly = totals.measuredNodes > 0 && totals.measuredNodes < totals.nodes;
    const usedNote = partly && `Use is measured on ${number(totals.measuredNodes)} of ${counted(totals.nodes, "node")}.`;
    return [
      head,
      tiles(totals, pending),
      el(".pair", capacityCards(totals, usedNote)),
      devicesCard(totals.devices),
      el(
        ".pair",
        card("Why pods wait", el("a", { href: "#/pending" }, "All pending pods"), reasons(pending)),
        card("Daemon", "", daemon(status)),
      ),
      card("Latest preemptions and moves", el("a", { href: "#/timeline" }, "Timeline"), disruptions(recent.slice(0, LISTED))),
    ];
  },
});
