// Amounts and times for people.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
export const ABSENT = "–";
export const UNITS = { cpuMilli: "cpu", memoryBytes: "memory" };

export const isCpu = (resource) => resource === "cpu" || resource.endsWith("batch-cpu");
export const shortName = (resource) => resource.replace("kubernetes.io/", "");
export const titleOf = (resource) => ({ cpu: "CPU", memory: "Memory", pods: "Pods" })[resource] ?? shortName(resource);
export const number = (value, digits = 0) => value.toLocaleString("en-US", { maximumFractionDigits: digits });
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (part, whole) => (part == null || !whole ? ABSENT : `${Math.round((100 * part) / whole)}%`);
export const sentence = (text) => text.replace(/^(?!berthd\b)[a-z](?=[a-z]*([ :,]|$))/, (first) => first.toUpperCase());

/** A refusal as its headline, then one clause for each group of nodes. */
export const clauses = (why) => why.split(/(?<=[.;]) (?=\d+ nodes?: )/).map((clause) => clause.replace(/[.;]$/, ""));

/** CPU is in cores. `exact` keeps the millicores of large figures, for terms that must add up. */
export function amount(resource, value, exact = false) {
  if (value == null) return ABSENT;
  if (isCpu(resource)) return number(value / 1000, exact || Math.abs(value) < 1e4 ? 3 : Math.abs(value) < 1e6 ? 1 : 0);
  if (!value || !/memory|storage|hugepages/.test(resource)) return number(value);
  const power = Math.min(Math.floor(Math.log2(Math.abs(value)) / 10), BYTE_UNITS.length - 1);
  return `${number(value / 1024 ** power, exact ? 2 : 1)}\u00a0${BYTE_UNITS[power]}`;
}

export function withUnit(resource, value, exact = false) {
  const unit = value != null && isCpu(resource) ? (value === 1000 ? "\u00a0core" : "\u00a0cores") : "";
  return amount(resource, value, exact) + unit;
}

export function amounts(values) {
  const parts = Object.entries(values).map(([name, value]) => `${shortName(name)}\u00a0${amount(name, value)}`);
  return parts.join(", ") || ABSENT;
}

export function duration(seconds) {
  const [unit, size] = [["d", 86400], ["h", 3600], ["m", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.max(0, Math.floor(seconds / size))}${unit}`;
}

export const age = (instant) => (instant ? duration((Date.now() - Date.parse(instant)) / 1000) : ABSENT);

export function clock(instant) {
  const date = new Date(instant);
  const time = date.toLocaleTimeString("en-GB");
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? time : `${date.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} ${time}`;
}
