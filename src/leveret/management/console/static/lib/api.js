// Requests to the HTTP API. The password is exchanged for a token at once, and never kept.
import { toBase64 } from "./bytes.js";
import { t } from "./i18n.js";
import { parseJson, toJson } from "./json.js";
import { queryString } from "./router.js";
import { SavedStore, Store } from "./store.js";

export const session = new SavedStore("token");
export const hasSessionExpired = new Store(false);
export const unreachableSince = new Store(null);
/** Rises with each change that this console makes, so that every view reads again. */
export const revision = new Store(0);

export class ApiError extends Error {
  /** With no answer from the broker, `status` is 0. */
  constructor(status, code, reason) {
    super(reason);
    Object.assign(this, { status, code });
  }
}

/** A template tag that escapes each name put in it. */
export function path(parts, ...names) {
  return String.raw(parts, ...names.map(encodeURIComponent));
}

export const exchangeInPath = (name) => name || "amq.default";
export const queuePath = ({ vhost, name }) => path`queues/${vhost}/${name}`;
export const exchangePath = ({ vhost, name }) => path`exchanges/${vhost}/${exchangeInPath(name)}`;
/** The list of one virtual host, or of all. */
export const within = (list, vhost) => (vhost ? `${list}/${encodeURIComponent(vhost)}` : list);

export async function send(method, target, { query, body, headers, signal } = {}) {
  // A browser resolves these itself, even if escaped, and would reach another object.
  if (target.split("/").some((name) => name === "." || name === "..")) {
    throw new ApiError(400, "", t("A browser cannot use the name “.” or “..”. Use leveretctl."));
  }
  const token = session.value;
  const response = await fetch(`api/${target}${queryString(query)}`, {
    method,
    signal,
    body: body === undefined || body instanceof Blob ? body : toJson(body),
    // With X-Requested-With, a refusal does not make the browser ask for a password.
    headers: { Authorization: `Bearer ${token}`, "X-Requested-With": "fetch", ...headers },
  }).catch(unreachable);
  const problem = response.ok ? null : await response.json().catch(() => null);
  if (problem === null && response.status >= 500) unreachable(); // A proxy's own answer.
  unreachableSince.set(null);
  if (response.ok) return response;
  const isOver = problem?.error === "not_authorized" || problem?.reason === "Not management user";
  if (isOver && token && token === session.value) {
    hasSessionExpired.set(true);
    session.set("");
  }
  throw new ApiError(response.status, problem?.error, problem?.reason ?? `HTTP ${response.status}`);
}

function unreachable(cause) {
  if (cause?.name === "AbortError") throw cause;
  unreachableSince.set(unreachableSince.value ?? Date.now());
  throw new ApiError(0, "", t("The broker cannot be reached."));
}

export async function ask(method, target, options) {
  const text = await (await send(method, target, options)).text().catch(unreachable);
  return text ? parseJson(text) : null;
}

export const get = (target, query) => ask("GET", target, { query });

export async function change(method, target, body, options) {
  try {
    return await ask(method, target, { body, ...options });
  } finally {
    revision.set(revision.value + 1);
  }
}

/** A PUT would silently replace it. */
export async function requireNew(list, name) {
  const similar = await get(list, { name, columns: "name" });
  if (similar.some((each) => each.name === name)) {
    throw new Error(t("“{name}” already exists.", { name }));
  }
}

export async function logIn(name, password) {
  const headers = { Authorization: `Basic ${toBase64(`${name}:${password}`)}` };
  const { token } = await ask("POST", "token", { headers });
  hasSessionExpired.set(false);
  session.set(token);
}

export async function logOut() {
  // Even if the broker is away, this browser forgets the token.
  await send("DELETE", "token", { signal: AbortSignal.timeout(3000) }).catch(() => {});
  session.set("");
}
