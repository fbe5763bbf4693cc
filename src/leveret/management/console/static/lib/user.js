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

export function useVhostNames() {
  const { data } = useApi("vhosts", { columns: "name" }, { every: 30_000 });
  return data?.map((vhost) => vhost.name);
}

export const usualVhost = (names) => (names?.includes("/") ? "/" : names?.[0]);
