// Every view, with its filters, is a URL: #/nodes?metric=cpu-used, #/pods/shop/web-0.

function decoded(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}

export function address() {
  const [path, ...search] = location.hash.replace(/^#\/?/, "").split("?");
  const query = Object.fromEntries(new URLSearchParams(search.join("?")));
  return { parts: path.split("/").filter(Boolean).map(decoded), query };
}

export function urlOf(parts, query = {}) {
  const search = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  return `#/${parts.map(encodeURIComponent).join("/")}${search && `?${search}`}`;
}

export const nodeUrl = (name) => urlOf(["nodes", name]);
export const searchUrl = (text) => urlOf(["search"], { text });
export const podUrl = (key) => urlOf(["pods", ...key.split("/")]);

/** Changes filters without a new history entry and without rebuilding the view. */
export function setQuery(changes) {
  const { parts, query } = address();
  history.replaceState(history.state, "", urlOf(parts, { ...query, ...changes }));
  dispatchEvent(new Event("querychange"));
}
