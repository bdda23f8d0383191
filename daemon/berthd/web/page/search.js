// The nodes and pods whose names contain what was typed into the search field.

import { nodeUrl, podUrl } from "./address.js";
import { el } from "./dom.js";
import { counted } from "./format.js";
import { card, empty, more, nodeLink, podLink, title } from "./parts.js";

const LISTED = 100;

function found(noun, names, count, link) {
  return count > 0 && card(counted(count, noun), "", el("ul.found", names.map((name) => el("li", link(name)))), more(count - names.length));
}

export const search = () => ({
  name: "Search",
  async load(get, { text = "" }) {
    const answer = await get("search", { text, limit: LISTED });
    const exact = [
      ...answer.nodes.filter((name) => name === text).map(nodeUrl),
      ...answer.pods.filter((key) => key.endsWith(`/${text}`)).map(podUrl),
    ];
    if (exact.length === 1) location.replace(exact[0]);
    return answer;
  },
  draw: ({ nodes, nodeCount, pods, podCount }, { text = "" }) => [
    title(`Names that contain “${text}”`),
    nodeCount + podCount === 0 && empty("No node or pod matches. For a pod that is gone, type its namespace/name."),
    found("node", nodes, nodeCount, nodeLink),
    found("pod", pods, podCount, podLink),
  ],
});
