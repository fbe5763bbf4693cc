// Routing. A view's address is in the URL's fragment, so one page works under any prefix.
import { noteArrival } from "./position.js";
import { Store, useStore } from "./store.js";

export function queryString(query = {}) {
  const given = Object.entries(query).filter(([, value]) => value || value === 0);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const href = (segments, query) =>
  `#/${segments.map(encodeURIComponent).join("/")}${queryString(query)}`;

function parse() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  try {
    const segments = path.replace(/\/$/, "").split("/").map(decodeURIComponent);
    return { segments, query: Object.fromEntries(new URLSearchParams(query)) };
  } catch {
    return { segments: [path], query: {} };
  }
}

// `entry` tells one entry of the history from another.
const read = () => ({ ...parse(), entry: noteArrival() });

const route = new Store(read());
addEventListener("hashchange", () => route.set(read()));

export const useRoute = () => useStore(route);

export function go(address) {
  location.hash = address;
  route.set(read());
}

/** Changes how the view is searched, sorted or paged, and adds nothing to the history. */
export function setQuery(changes) {
  const { segments, query } = route.value;
  history.replaceState(history.state, "", href(segments, { ...query, ...changes }));
  route.set(read());
}
