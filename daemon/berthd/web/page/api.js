// Reads the daemon's JSON API. Paths are relative, so the page also works behind a proxy's prefix.

const TOKEN = "berthd-token";
const TIMEOUT_MS = 30000;

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);

/** One refresh of a view: its requests, and the age of the oldest answer among them. */
export class Reading {
  ageSeconds = 0;

  constructor(signal) {
    this.signal = AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]);
  }

  get = async (parts, query = {}) => {
    const path = [parts].flat().map(encodeURIComponent).join("/");
    const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== "" && value != null));
    // max-stale lets the daemon repeat an answer that was costly to work out.
    const headers = { "Cache-Control": "max-stale" };
    if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem(TOKEN)}`;
    const reply = await fetch(`v1/${path}?${search}`, { headers, signal: this.signal });
    if (!reply.ok) {
      const body = await reply.json().catch(() => ({}));
      throw new Refused(reply.status, body.error ?? `the server answered ${reply.status}`);
    }
    this.ageSeconds = Math.max(this.ageSeconds, Number(reply.headers.get("Age")));
    return reply.json();
  };
}
