// Gangs: the list, and one gang with its domains, reservation and members.

import { urlOf } from "./address.js";
import { el } from "./dom.js";
import { ABSENT, age, amounts, counted, number, sentence } from "./format.js";
import { card, empty, facts, filter, joined, more, nodeLink, pill, podLink, table, time, title } from "./parts.js";

const LISTED = 200;
const LISTED_NODES = 30;
const TONES = { running: "good", placeable: "good", broken: "bad", waiting: "warn", reserved: "warn", preempting: "warn" };

const state = (group) => pill(group.state, TONES[group.state]);
export const podGroupLink = (key) => el("a.name", { href: urlOf(["podgroups", ...key.split("/")]) }, key);

export const podGroups = () => ({
  name: "Gangs",
  head: el(".head", title("Gangs"), el(".controls", filter("namespace", "Namespace"))),
  load: (get, { namespace }) => get("podgroups", { namespace, limit: LISTED }),
  draw({ items, total }, query) {
    if (!items.length) return empty(query.namespace ? "No gang matches." : "There are no gangs.");
    const row = (group) => [
      podGroupLink(group.name),
      state(group),
      number(group.minMember),
      number(group.placed),
      number(group.pending),
      age(group.createdAt),
      group.expectedStart ? time(group.expectedStart) : ABSENT,
      sentence(group.why) || ABSENT,
    ];
    const headers = ["PodGroup", "State", ">Minimum", ">Placed", ">Pending", ">Age", "Expected start", "*Why"];
    return card("PodGroups", counted(total, "gang"), table(headers, items.map(row)), more(total - items.length));
  },
});

function reservationCard({ pods, nodes, expectedStart, expiresAt }) {
  const details = facts([
    ["Expected start", expectedStart ? time(expectedStart) : "Unknown, since the pods there have no deadlines"],
    ["Lapses at", time(expiresAt)],
    ["Nodes", joined(nodes.slice(0, LISTED_NODES).map(nodeLink))],
  ]);
  return card("Reservation", `room for ${counted(pods, "pod")}`, details, more(nodes.length - LISTED_NODES));
}

function draw(answer) {
  const { group, members, domains } = answer;
  const details = facts([
    ["Members", `${number(group.placed)} placed and ${number(group.pending)} pending, of at least ${number(group.minMember)}`],
    ["Minimum resources", Object.keys(answer.minResources).length > 0 && amounts(answer.minResources)],
    ["Queue", group.queue],
    ["Topology", answer.topology],
    ["Domain", answer.domain],
    ["Earliest start", answer.earliestStart && [time(answer.earliestStart), ", if no other pod came first"]],
    ["Declared by", group.kind],
    ["Phase", group.phase],
    ["Age", group.createdAt && age(group.createdAt)],
  ]);
  const domainRow = ({ domain, fitting, lacks }) => [domain, number(fitting), lacks];
  const memberRow = (member) => [podLink(member.pod), member.task || ABSENT, member.state, nodeLink(member.node), amounts(member.requests)];
  return [
    title(group.name, state(group)),
    group.why && el(`.notice.verdict.${answer.canNeverRun ? "bad" : "warn"}`, el("p", `${sentence(group.why)}.`)),
    card("Gang", "", details),
    answer.reservation && reservationCard(answer.reservation),
    domains.length > 0 &&
      card(
        "Domains",
        `the nearest ${number(domains.length)} of ${number(answer.domainsTried)}`,
        table(["Domain", ">Members that fit", "*Lacks"], domains.map(domainRow)),
      ),
    members.length > 0 &&
      card(
        "Members",
        counted(members.length, "pod"),
        table(["Pod", "Task", "State", "Node", "*Requests"], members.slice(0, LISTED).map(memberRow)),
        more(members.length - LISTED),
      ),
  ];
}

export const podGroup = (namespace, name) => ({
  name: `${namespace}/${name}`,
  load: (get) => get(["podgroups", namespace, name]),
  draw,
});
