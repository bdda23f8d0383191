// A batch figure as a waterfall: capacity, each term that changes it, and what is left.

import { el } from "./dom.js";
import { amount, sentence, titleOf, withUnit } from "./format.js";
import { card } from "./parts.js";

export function waterfall(resource, figure) {
  let level = 0;
  const steps = figure.terms.map((term) => ({ ...term, from: level, to: (level += term.amount) }));
  steps.push({ name: "offered to batch", amount: figure.amount, note: "", from: 0, to: figure.amount, isResult: true });
  const lowest = Math.min(0, ...steps.map((step) => step.to));
  const span = Math.max(...steps.map((step) => step.to)) - lowest || 1;
  const along = (value) => `${((100 * value) / span).toFixed(2)}%`;
  const row = (step, index) => {
    const tone = step.isResult ? "offered" : index === 0 ? "capacity" : step.amount < 0 ? "taken" : "given";
    const style = { left: along(Math.min(step.from, step.to) - lowest), width: along(Math.abs(step.amount)) };
    const sign = index === 0 || step.isResult || !step.amount ? "" : step.amount < 0 ? "−" : "+";
    return el(
      `li.${step.isResult ? "result" : step.amount ? "" : "quiet"}`,
      el("span", sentence(`${step.name} `), step.note && el("small", step.note)),
      el(".track", step.amount !== 0 && el(`.fill.${tone}`, { style })),
      el("span.figure", sign + amount(resource, Math.abs(step.amount), true)),
    );
  };
  const name = resource === "cpu" ? titleOf(resource) : resource;
  return card(`Batch ${name}: ${withUnit(resource, figure.amount, true)}`, `policy: ${figure.policy}`, el("ol.waterfall", steps.map(row)));
}
