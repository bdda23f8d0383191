// What berthd has said about pods and nodes, newest first.

import { el } from "./dom.js";
import { counted } from "./format.js";
import { card, choice, empty, eventTable, filter, title } from "./parts.js";

const LISTED = 200;

export function events() {
  let isPaused = false;
  let shown;
  const onclick = ({ target }) => {
    isPaused = !isPaused;
    target.textContent = isPaused ? "Resume" : "Pause";
    dispatchEvent(new Event("querychange"));
  };
  const controls = el(
    ".controls",
    choice("type", "Type", [["", "All"], ["warning", "Warnings"]]),
    filter("namespace", "Namespace"),
    filter("text", "Contains"),
    el("button", { type: "button", onclick }, "Pause"),
  );
  return {
    name: "Events",
    isPaused: () => isPaused,
    head: el(".head", title("Events"), controls),
    async load(get, { namespace, text, type }) {
      const query = { namespace, text, warnings: type === "warning" ? "true" : "", limit: LISTED };
      const [asked, list] = [JSON.stringify(query), await get("events", query)];
      if (!isPaused || shown?.asked !== asked) shown = { asked, list };
      return shown.list;
    },
    draw({ items }, query) {
      if (!items.length) return empty(Object.keys(query).length ? "No event matches." : "Nothing has happened yet.");
      return card("Newest first", items.length < LISTED ? counted(items.length, "event") : `the last ${LISTED}`, eventTable(items));
    },
  };
}
