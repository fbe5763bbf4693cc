// Who is logged in, and what they may do. The API decides; this only hides what it would refuse.
import { useApi } from "./polling.js";
import { Store, useStore } from "./store.js";
import { useLayoutEffect } from "./ui.js";

const EVERY_MS = 5000;
const NO_RIGHTS = { configure: false, write: false, read: false };

const identity = new Store(null);
const permissions = new Store(null);
// The nodes come with the virtual hosts, since not every user may list them.
const places = new Store(null);

function useShared(store, target, query, again) {
  const answer = useApi(target, query, { every: EVERY_MS, again });
  useLayoutEffect(() => store.set(answer.data ?? store.value), [answer.data]);
  useLayoutEffect(() => () => store.set(null), []);
  const data = useStore(store) ?? undefined;
  const isFresh = !answer.error && answer.isStale === false && answer.data === data;
  return { data, error: answer.error, isFresh };
}

/**
 * Polls the user, their permissions and their virtual hosts for the hooks below, and reads the last
 * two at once when `again` changes. Returns `{data, error}` as `useApi` does, and `areHostsFresh`,
 * which says that they have been read since that change.
 */
export function useSession(again) {
  const user = useShared(identity, "whoami");
  const rights = useShared(permissions, "whoami/permissions", {}, again);
  const hosts = useShared(places, "vhosts", { columns: "name,cluster_state" }, again);
  return {
    data: rights.data && user.data,
    error: user.error ?? rights.error,
    areHostsFresh: rights.isFresh && hosts.isFresh,
  };
}

export function useUser() {
  const { name, tags } = useStore(identity) ?? { name: "", tags: [] };
  const administers = tags.includes("administrator");
  return {
    name,
    administers,
    monitors: administers || tags.includes("monitoring"),
    makesPolicies: administers || tags.includes("policymaker"),
  };
}

export function usePlaces() {
  const states = useStore(places)?.[0]?.cluster_state ?? {};
  return { nodes: Object.keys(states).sort() };
}

/**
 * The virtual hosts whose contents the user may see. With `right`, only those in which they have
 * that right to something. With `all`, also those whose clients and totals the monitoring tag
 * shows.
 */
export function useVhostNames({ all, right } = {}) {
  const seen = useStore(places)?.map(({ name }) => name);
  const entered = useStore(permissions)?.filter((each) => !right || each[right]);
  const { administers } = useUser();
  return all || (administers && !right) ? seen : entered?.map(({ vhost }) => vhost);
}

/** Whether the user has `right` to anything in that virtual host or, without one, in any. */
export function useHasRight(right, vhost) {
  const names = useVhostNames({ right }) ?? [];
  return vhost ? names.includes(vhost) : names.length > 0;
}

/** Whether the user has a permission in that virtual host. An administrator may look without. */
export const useMayEnter = (vhost) => useStore(permissions)?.some((each) => each.vhost === vhost);

/** The rights to one queue or exchange, as `{configure, write, read}`, once they are known. */
export function useRights(vhost, name) {
  const { data, error } = useApi("whoami/permissions", { name }, { every: EVERY_MS });
  if (!data) return error && NO_RIGHTS;
  return data.find((each) => each.vhost === vhost) ?? NO_RIGHTS;
}

export const usualVhost = (names) => (names?.includes("/") ? "/" : names?.[0]);
