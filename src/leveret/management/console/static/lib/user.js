// Who is logged in, and what their tags allow. The API decides; this only hides what it refuses.
import { useApi } from "./polling.js";
import { Store, useStore } from "./store.js";

export const identity = new Store(null);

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

/** The nodes come with the virtual hosts, since not every user may list them. */
export function usePlaces() {
  const { data } = useApi("vhosts", { columns: "name,cluster_state" }, { every: 30_000 });
  return {
    vhosts: data?.map((vhost) => vhost.name),
    nodes: Object.keys(data?.[0]?.cluster_state ?? {}).sort(),
  };
}

export const useVhostNames = () => usePlaces().vhosts;

export const usualVhost = (names) => (names?.includes("/") ? "/" : names?.[0]);
