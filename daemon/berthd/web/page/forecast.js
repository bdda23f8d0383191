// One resource's recent use, predicted peak and batch offer over time, for a node that offers at a stated risk.

import { el } from "./dom.js";
import { amount, clock, number, sentence, titleOf, withUnit } from "./format.js";
import { card, empty, legend } from "./parts.js";

const SIZE = 1000;

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function plot({ resource, capacity, history }) {
  const times = history.map((step) => Date.parse(step.at));
  const span = times.at(-1) - times[0] || 1;
  const usualGap = times.slice(1).map((time, index) => time - times[index]).sort((a, b) => a - b)[(times.length >> 1) - 1];
  // The line breaks where a step has no value, and where reports were missing.
  const line = (key) => {
    const moves = history.map((step, index) => {
      if (step[key] == null) return "";
      const continues = history[index - 1]?.[key] != null && times[index] - times[index - 1] <= 3 * Math.max(usualGap, 1000);
      const [x, y] = [(times[index] - times[0]) / span, 1 - Math.min(step[key] / capacity, 1)];
      return `${continues ? "L" : "M"}${(x * SIZE).toFixed(1)} ${(y * SIZE).toFixed(1)}h0`;
    });
    return svg("path", { class: key, d: moves.join("") });
  };
  const label = `${titleOf(resource)} use, predicted peak and batch offer over time`;
  const frame = { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", role: "img", "aria-label": label };
  const grid = svg("path", { class: "grid", d: [0, SIZE / 2, SIZE].map((y) => `M0 ${y}H${SIZE}`).join("") });
  return el(
    ".forecast",
    el(".levels", [capacity, capacity / 2, 0].map((level) => el("span", amount(resource, level)))),
    svg("svg", frame, grid, line("offered"), line("predictedPeak"), line("used")),
    el(".times", [history[0], history.at(-1)].map((step) => el("span", clock(step.at)))),
  );
}

export function forecastCard(forecast) {
  const { resource, riskPercent, whyUnused, peak, allowance, margin, predictedPeak, history } = forecast;
  const unit = (value) => withUnit(resource, value);
  const summary = whyUnused
    ? `The reclaim threshold applies for now: ${whyUnused}.`
    : `The predicted peak is ${unit(predictedPeak)}: a recent peak of ${unit(peak)}, ${unit(allowance)} for new pods ` +
      `and a margin of ${unit(margin)}.`;
  const entries = [["line-used", "Services' use"], ["line-peak", "Predicted peak"], ["line-offered", "Offered to batch"]];
  return card(
    `${titleOf(resource)} forecast`,
    `risk: ${number(riskPercent, 3)}%`,
    el("p", sentence(summary)),
    history.length > 1 ? [plot(forecast), legend(entries)] : empty("No steps to plot yet."),
  );
}
