// Pieces that several views use.

import { address, nodeUrl, podUrl, setQuery } from "./address.js";
import { el } from "./dom.js";
import { ABSENT, clock, number, sentence } from "./format.js";

const TYPING_PAUSE_MS = 250;

export const pill = (text, tone = "") => el(`span.pill.${tone}`, text);
export const quiet = (...text) => el("span.quiet", text);
export const empty = (...text) => el("p.empty", text);
export const nodeLink = (name) => (name ? el("a.name", { href: nodeUrl(name) }, name) : ABSENT);
export const podLink = (key) => el("a.name", { href: podUrl(key) }, key);
export const joined = (nodes, between = ", ") => nodes.map((node, index) => [index > 0 && between, node]);
export const time = (instant) => el("time", { datetime: instant, title: instant }, clock(instant));

/** With `changes` to the URL's query, it is a button that makes them. */
export function more(count, changes) {
  const text = `and ${number(count)} more`;
  const opener = changes && el("button.link", { type: "button", "data-query": JSON.stringify(changes) }, text);
  return count > 0 && el("p.foot", opener || text);
}

/** A daemon's error, with the names that it suggests as links. */
export function refusal(message, link) {
  const [, cause, names] = message.match(/^(.*; did you mean )(.*)\?$/s) ?? [];
  return empty(names && link ? [sentence(cause), joined(names.split(" or ").map((name) => link(name)), " or "), "?"] : sentence(message));
}

export function title(text, ...beside) {
  return el(".title", el("h1", text), beside);
}

export function card(heading, aside, ...content) {
  return el("section.card", el("header", el("h2", heading), aside && el("span.quiet", aside)), content);
}

export function facts(pairs) {
  const given = pairs.filter(([, value]) => value != null && value !== "" && value !== false);
  return el("dl.facts", given.map(([name, value]) => [el("dt", name), el("dd", value)]));
}

/** A header that starts with ">" is a column of figures, and one with "*" is prose. On a phone, rows become blocks.
 * `keys` name the rows, so that the focus stays on a row when others arrive. */
export function table(headers, rows, keys = []) {
  const kinds = headers.map((header) => ({ ">": "figure", "*": "prose" })[header[0]] ?? "");
  const names = headers.map((header) => header.replace(/^[>*]/, ""));
  const cell = (value, column) =>
    el(`td.${kinds[column]}.${value === ABSENT ? "absent" : ""}`, { "data-name": names[column] }, el("span", value));
  return el(
    "table",
    el("thead", el("tr", names.map((name, column) => el(`th.${kinds[column]}`, { scope: "col" }, name)))),
    el("tbody", rows.map((row, index) => el("tr", { "data-key": keys[index] }, row.map(cell)))),
  );
}

/** `marks` are [value, class, label] ticks, such as a guarantee. */
export function bar(value, whole, tone, marks = []) {
  const along = (part) => `${whole > 0 ? Math.min(100, (100 * (part ?? 0)) / whole).toFixed(2) : 0}%`;
  return el(
    ".bar",
    el(`.fill.${tone}`, { style: { width: along(value) } }),
    marks.map(([at, kind, label]) => el(`.mark.${kind}`, { style: { left: along(at) }, title: label })),
  );
}

export function legend(entries) {
  return el("ul.legend", entries.map(([kind, text]) => el("li", el(`i.${kind}`), text)));
}

/** A text field that is kept in the URL's query. */
export function filter(name, label, placeholder = "") {
  let timer;
  const oninput = ({ target }) => {
    clearTimeout(timer);
    timer = setTimeout(() => target.isConnected && setQuery({ [name]: target.value.trim() }), TYPING_PAUSE_MS);
  };
  const value = address().query[name] ?? "";
  const typing = { autocomplete: "off", autocapitalize: "none", spellcheck: "false" };
  return el("label", label, el("input", { type: "search", name, value, placeholder, oninput, ...typing }));
}

/** A choice that is kept in the URL's query. The first option is the default. */
export function choice(name, label, options) {
  const chosen = address().query[name];
  const onchange = ({ target }) => setQuery({ [name]: target.selectedIndex ? target.value : "" });
  const items = options.map(([value, text]) => el("option", { value, selected: value === chosen }, text));
  return el("label", label, el("select", { name, onchange }, items));
}

export function subjectLink({ kind, subject }) {
  return kind === "Pod" ? podLink(subject) : kind === "Node" ? nodeLink(subject) : `${kind} ${subject}`;
}

export function eventTable(events, withSubject = true) {
  const row = (event) => [
    time(event.at),
    pill(event.reason, event.warning || event.evicts ? "warn" : ""),
    ...(withSubject ? [subjectLink(event)] : []),
    sentence(event.note),
  ];
  const newestFirst = events.toReversed();
  const keys = newestFirst.map(({ at, subject, reason }) => `${at} ${subject} ${reason}`);
  return table(["Time", "Reason", ...(withSubject ? ["About"] : []), "*Message"], newestFirst.map(row), keys);
}
