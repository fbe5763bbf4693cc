// Runs a search for messages, with its progress and a way to cancel it.
import { ask, get, path, revision } from "./api.js";
import { newId } from "./bytes.js";
import { toJson } from "./json.js";
import { useStore } from "./store.js";
import { useEffect, useState } from "./ui.js";

const PROGRESS_MS = 500;

/**
 * Tries each of `attempts`, which are the keys of a search, until one finds something. Returns
 * `{data, error}` as `useApi` does, with the `keys` that were used last. While it runs there are
 * `progress` and `cancel`. `options` are further parameters. With no attempts it asks nothing.
 */
export function useSearch(vhost, attempts, options) {
  const [answer, setAnswer] = useState({});
  const request = toJson([vhost, attempts, options]);
  useEffect(() => {
    if (!vhost || !attempts.length) return;
    const ending = new AbortController();
    const { signal } = ending;
    const id = newId();
    const status = path`find/${vhost}/searches/${id}`;
    let isCancelled = false;
    function cancel() {
      isCancelled = true;
      ask("DELETE", status).catch(() => {}); // It has ended meanwhile.
    }
    async function watch() {
      const progress = await get(status).catch(() => null);
      if (progress && !signal.aborted) setAnswer((now) => (now.cancel ? { ...now, progress } : now));
    }
    async function search() {
      let result;
      for (const keys of attempts) {
        const query = { ...keys, ...options, id };
        result = { keys, data: await ask("GET", path`find/${vhost}`, { query, signal }) };
        if (result.data.matches.length || isCancelled) break;
      }
      return result;
    }
    const timer = setInterval(watch, PROGRESS_MS);
    setAnswer((earlier) => ({ ...(earlier.request === request && earlier), request, cancel }));
    search()
      .catch((error) => ({ error }))
      .then((result) => {
        clearInterval(timer);
        if (!signal.aborted) setAnswer({ request, ...result });
      });
    return () => {
      clearInterval(timer);
      ending.abort(); // The broker ends a search whose client has gone.
    };
  }, [request, useStore(revision)]);
  return answer.request === request ? answer : {};
}
