// Shows the view that the URL names and keeps it fresh.
//
// A view is a function of the URL's path that returns { name, head?, load(get, query), draw(data, query) }.
// It may also have `link(name)`, for the names that a 404 suggests, and `isPaused()`.
// `head` is built once, so it may hold controls. What `draw` returns replaces the rest after each load.

import { address, podUrl, searchUrl, setQuery } from "./address.js";
import { Reading, Refused, hasToken, keepToken } from "./api.js";
import { el, show } from "./dom.js";
import { events } from "./events.js";
import { clock, duration, sentence } from "./format.js";
import { node } from "./node.js";
import { nodes } from "./nodes.js";
import { overview } from "./overview.js";
import { card, empty, refusal, title } from "./parts.js";
import { pending } from "./pending.js";
import { pod } from "./pod.js";
import { podGroup, podGroups } from "./podgroups.js";
import { queue } from "./queue.js";
import { queues } from "./queues.js";
import { search } from "./search.js";
import { timeline } from "./timeline.js";

const REFRESH_MS = 3000;
const SILENT_SECONDS = 12;
const FIRST_ANSWER_SECONDS = 3;
const OLD_ROWS_MS = 400;
const LIVE_SECONDS = 12;
const VIEWS = {
  "": overview,
  nodes,
  "nodes/": node,
  "pods//": pod,
  queues,
  "queues/": queue,
  pending,
  podgroups: podGroups,
  "podgroups//": podGroup,
  timeline,
  events,
  search,
};

const [main, banner, pulse] = ["main", "banner", "pulse"].map((id) => document.getElementById(id));
const scrollPositions = new Map();
let view, body, aborter, timer, heardAt, readAt, failure, shownHash, entry, returnTo;
let askedAt; // when the oldest request that is still unanswered was made

function unknown() {
  return { name: "Not found", load: () => null, draw: () => [title("Not found"), empty("There is no such view.")] };
}

function open() {
  const [first = "", ...rest] = address().parts;
  const route = first + "/".repeat(rest.length);
  view = (Object.hasOwn(VIEWS, route) ? VIEWS[route] : unknown)(...rest);
  body = el(".body");
  main.replaceChildren(view.head ?? "", body);
  clearRows();
  document.title = `${view.name} · berthd`;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.getAttribute("href") === `#/${first}` ? "page" : null;
  }
  refresh();
}

function clearRows() {
  readAt = undefined;
  main.ariaBusy = "true";
  main.classList.add("refused");
  showFreshness();
}

/** The old rows stay for a moment, so that typing does not flicker, but never stand under the new filter for long. */
function changeQuery() {
  if (!view) return;
  refresh();
  setTimeout(() => view && shownHash !== location.hash && clearRows(), OLD_ROWS_MS);
}

/** Each entry of the history gets an id, under which its scroll position is kept for the way back. */
function navigate() {
  scrollPositions.set(entry, scrollY);
  if (!history.state) history.replaceState({ id: Math.random() }, "");
  entry = history.state.id;
  returnTo = scrollPositions.get(entry);
  open();
  scrollTo(0, 0);
}

async function refresh() {
  clearTimeout(timer);
  aborter?.abort();
  const { signal } = (aborter = new AbortController());
  const reading = new Reading(signal);
  const [{ query }, { hash }] = [address(), location];
  askedAt ??= Date.now();
  let data, error;
  try {
    data = await view.load(reading.get, query);
  } catch (caught) {
    error = caught;
  }
  if (signal.aborted) return;
  main.ariaBusy = askedAt = null;
  const status = error instanceof Refused ? error.status : 0;
  if (status === 401 || status === 403) return signIn(status);
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
  failure = error && status !== 400 && status !== 404 ? error : undefined;
  if (!failure) {
    heardAt = Date.now();
    readAt = heardAt - 1000 * reading.ageSeconds;
    main.classList.toggle("refused", Boolean(error));
    show(body, error ? [!view.head && title(view.name), refusal(error.message, view.link)] : view.draw(data, query));
    shownHash = hash;
    if (returnTo) scrollTo(0, returnTo);
    returnTo = undefined;
  }
  showFreshness();
}

function showFreshness() {
  if (!view) return;
  const seconds = readAt ? (Date.now() - readAt) / 1000 : 0;
  const silentSeconds = askedAt ? (Date.now() - askedAt) / 1000 : 0;
  const asOf = readAt ? ` What you see is from ${clock(readAt)}, ${duration(seconds)} ago.` : "";
  let [state, tone, warning] = readAt ? ["Live", "good", ""] : ["Connecting", "", ""];
  if (failure instanceof Refused) {
    [state, tone, warning] = ["Unavailable", "bad", `${sentence(failure.message)}.${asOf}`];
  } else if (failure) {
    [state, tone, warning] = ["Offline", "bad", `The daemon at ${location.host} does not answer.${asOf}`];
  } else if (!readAt && silentSeconds > FIRST_ANSWER_SECONDS) {
    [state, tone, warning] = ["Delayed", "warn", `The daemon has not answered for ${duration(silentSeconds)}.`];
  } else if (readAt && Date.now() - heardAt > 1000 * SILENT_SECONDS) {
    [state, tone, warning] = ["Delayed", "warn", `This data is old.${asOf}`];
  } else if (view.isPaused?.()) {
    [state, tone] = ["Paused", ""];
  } else if (seconds > LIVE_SECONDS) {
    // A healthy daemon repeats a costly answer for up to a minute, which is no cause for alarm.
    [state, tone] = [`${duration(seconds)} old`, ""];
  }
  if (!readAt) show(body, empty(warning ? "There is nothing to show until the daemon answers." : "Loading…"));
  showState(state, tone, warning);
}

function showState(state, tone, warning) {
  pulse.className = `pill ${tone}`;
  show(pulse, state);
  banner.hidden = !warning;
  banner.className = tone;
  // An alert is read aloud at each change, so the count of seconds must not interrupt.
  banner.ariaLive = banner.textContent ? "off" : "assertive";
  show(banner, warning);
  main.classList.toggle("old", tone === "bad");
}

function signIn(status) {
  const input = el("input", { type: "password", required: true, pattern: " *[!-~]+ *", autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    keepToken(input.value.trim());
    open();
  };
  const complaint = status === 403 ? "These credentials may not read." : hasToken() && "That token was not accepted.";
  const form = el(
    "form.sign-in",
    { onsubmit },
    el("p", "This berthd needs a bearer token with the right to read. It is kept until you close this tab."),
    complaint && el("p.bad-text", { role: "alert" }, complaint),
    el("label", "Token", input),
    el("button.primary", "Sign in"),
  );
  view = undefined;
  main.replaceChildren(el(".narrow", card("Sign in", "", form)));
  showState("Signed out", "", "");
  input.focus();
}

function find(event) {
  event.preventDefault();
  const name = event.target.elements.name.value.trim();
  if (name) location.hash = /^[^/]+\/[^/]+$/.test(name) ? podUrl(name) : searchUrl(name);
  event.target.reset();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  dispatchEvent(new Event("themechange"));
}

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const systemTheme = () => (systemIsDark.matches ? "dark" : "light");
const followTheme = () => setTheme(localStorage.getItem("berthd-theme") ?? systemTheme());

document.getElementById("theme").addEventListener("click", () => {
  const other = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  if (other === systemTheme()) localStorage.removeItem("berthd-theme");
  else localStorage.setItem("berthd-theme", other);
  followTheme();
});
document.getElementById("skip").addEventListener("click", () => main.focus());
document.getElementById("find").addEventListener("submit", find);
document.addEventListener("visibilitychange", () => view && !document.hidden && refresh());
systemIsDark.addEventListener("change", followTheme);
addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.closest("input, select")) {
    event.preventDefault();
    document.querySelector("#find input").focus();
  }
});
addEventListener("hashchange", () => {
  navigate();
  main.focus({ preventScroll: true });
});
addEventListener("querychange", changeQuery);
main.addEventListener("click", ({ target }) => target.dataset.query && setQuery(JSON.parse(target.dataset.query)));
setInterval(showFreshness, 1000);
followTheme();
history.scrollRestoration = "manual";
navigate();
