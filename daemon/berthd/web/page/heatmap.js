// Nodes as coloured cells on one canvas, which stays quick at 5,000 where as many elements would not.

import { nodeUrl } from "./address.js";
import { el, show } from "./dom.js";

const LEVELS = 6;
const HEADING_PX = 26;
const AREA_HEIGHT_PX = 460;
const NAMED_CELL = { width: 132, height: 54 };
const MOST_NAMED_CELLS = 48;
const SMALLEST_CELL_PX = 7;
const LARGEST_CELL_PX = 44;

export class HeatMap extends HTMLElement {
  #canvas = el("canvas", { tabindex: 0, role: "application", "aria-roledescription": "heat map" });
  #tip = el(".tip", { hidden: true, role: "status" });
  #groups = [];
  #cells = [];
  #describe;
  #current;
  #redraw = () => this.#draw();
  #resizes = new ResizeObserver(() => requestAnimationFrame(this.#redraw));

  connectedCallback() {
    const canvas = this.#canvas;
    this.append(canvas, this.#tip);
    canvas.onpointermove = (event) => this.#point(this.#cellAt(event));
    canvas.onpointerleave = canvas.onblur = () => this.#point(undefined);
    canvas.onfocus = () => canvas.matches(":focus-visible") && this.#point(this.#cell() ?? this.#cells[0]);
    canvas.onclick = (event) => this.#visit(this.#cellAt(event));
    canvas.onkeydown = (event) => this.#press(event);
    this.#resizes.observe(this);
    addEventListener("themechange", this.#redraw);
  }

  disconnectedCallback() {
    this.#resizes.disconnect();
    removeEventListener("themechange", this.#redraw);
  }

  /** `groups` is [heading, [{ node, share, text }]]; a null share has no data. `describe(node)` fills the tip. */
  update(groups, describe, label) {
    [this.#groups, this.#describe] = [groups, describe];
    this.#canvas.ariaLabel = `${label}. Arrow keys move between nodes, and Enter opens one.`;
    this.#draw();
  }

  #cell = () => this.#cells.find((cell) => cell.node.name === this.#current);

  #cellAt({ offsetX: x, offsetY: y }) {
    return this.#cells.find((cell) => x >= cell.x && x < cell.x + cell.width && y >= cell.y && y < cell.y + cell.height);
  }

  #visit(cell) {
    if (cell) location.hash = nodeUrl(cell.node.name);
  }

  #press(event) {
    const cells = this.#cells;
    const here = this.#cell() ?? cells[0];
    if (!here) return;
    const inRowOf = (other) => other && cells.findLast((cell) => cell.y === other.y && cell.x <= here.x);
    const moves = {
      ArrowLeft: () => cells[cells.indexOf(here) - 1],
      ArrowRight: () => cells[cells.indexOf(here) + 1],
      ArrowUp: () => inRowOf(cells.findLast((cell) => cell.y < here.y)),
      ArrowDown: () => inRowOf(cells.find((cell) => cell.y > here.y)),
      Home: () => cells[0],
      End: () => cells.at(-1),
      Enter: () => this.#visit(here),
    };
    if (!Object.hasOwn(moves, event.key)) return;
    event.preventDefault();
    this.#point(moves[event.key]() ?? here);
    this.#tip.scrollIntoView({ block: "nearest" });
  }

  #point(cell) {
    if (cell?.node.name === this.#current) return;
    this.#current = cell?.node.name;
    this.#canvas.style.cursor = cell ? "pointer" : "";
    this.#draw();
  }

  #layOut(width) {
    const count = this.#groups.reduce((sum, [, members]) => sum + members.length, 0);
    const named = count <= MOST_NAMED_CELLS;
    const side = Math.max(SMALLEST_CELL_PX, Math.min(LARGEST_CELL_PX, Math.sqrt((width * AREA_HEIGHT_PX) / count)));
    const columns = Math.max(1, Math.floor(width / (named ? NAMED_CELL.width : Math.floor(side))));
    const size = named ? { ...NAMED_CELL, width: width / columns } : { width: width / columns, height: Math.floor(side) };
    const headings = [];
    let top = 0;
    this.#cells = this.#groups.flatMap(([heading, members]) => {
      if (heading) headings.push([heading, (top += HEADING_PX) - 8]);
      const [start, rowOf] = [top, (index) => Math.floor(index / columns)];
      top += Math.ceil(members.length / columns) * size.height;
      return members.map((member, index) => ({
        ...member,
        ...size,
        x: (index % columns) * size.width,
        y: start + rowOf(index) * size.height,
      }));
    });
    return { named, headings, height: top, gap: named ? 6 : side > 20 ? 3 : side > 9 ? 2 : 1 };
  }

  #draw() {
    const width = this.clientWidth;
    if (!width) return;
    const { named, headings, height, gap } = this.#layOut(width);
    const style = getComputedStyle(this);
    const colour = (name) => style.getPropertyValue(`--${name}`);
    const fills = Array.from({ length: LEVELS }, (_, level) => colour(`heat-${level}`));
    const [noData, bad] = [colour("no-data"), colour("bad")];
    const canvas = this.#canvas;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    canvas.style.height = `${height}px`;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `600 12px ${style.fontFamily}`;
    pen.fillStyle = colour("quiet");
    for (const [heading, y] of headings) pen.fillText(fitted(pen, heading, width), 0, y);
    for (const cell of this.#cells) {
      const level = cell.share == null ? -1 : Math.max(0, Math.min(LEVELS - 1, Math.floor(cell.share * (LEVELS - 1))));
      const x = Math.round(cell.x);
      const box = [x, cell.y, Math.round(cell.x + cell.width) - x - gap, cell.height - gap];
      pen.fillStyle = fills[level] ?? noData;
      pen.beginPath();
      pen.roundRect(...box, gap);
      pen.fill();
      if (cell.node.status !== "Ready") flag(pen, box, bad);
      if (named) {
        pen.fillStyle = colour(level >= 3 ? "on-hot" : "text");
        pen.font = `12px ${style.fontFamily}`;
        pen.fillText(fitted(pen, cell.node.name, box[2] - 24), x + 9, cell.y + 19);
        pen.font = `600 14px ${style.fontFamily}`;
        pen.fillText(cell.text, x + 9, cell.y + 38);
      }
      if (cell.node.name === this.#current) {
        [pen.strokeStyle, pen.lineWidth] = [colour("text"), 2];
        pen.strokeRect(box[0] + 1, box[1] + 1, box[2] - 2, box[3] - 2);
      }
    }
    this.#showTip(width);
  }

  #showTip(width) {
    const [cell, tip] = [this.#cell(), this.#tip];
    tip.hidden = !cell;
    if (!cell) return;
    show(tip, this.#describe(cell.node));
    tip.style.left = `${Math.max(0, Math.min(cell.x, width - tip.offsetWidth))}px`;
    tip.style.top = `${cell.y + cell.height + 4}px`;
  }
}

/** A corner on a node that is not ready, so that colour alone does not carry it. */
function flag(pen, [x, y, width, height], colour) {
  const side = Math.min(14, height);
  pen.fillStyle = colour;
  pen.beginPath();
  pen.moveTo(x + width - side, y);
  pen.lineTo(x + width, y);
  pen.lineTo(x + width, y + side);
  pen.fill();
}

/** Node names differ at their ends, so the start gives way. */
function fitted(pen, text, width) {
  if (pen.measureText(text).width <= width) return text;
  let tail = text.slice(-200);
  while (tail && pen.measureText(`…${tail}`).width > width) tail = tail.slice(1);
  return `…${tail}`;
}

customElements.define("heat-map", HeatMap);
