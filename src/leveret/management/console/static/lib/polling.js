// Polls the API, to keep a view up to date.
import { ask, revision } from "./api.js";
import { toJson } from "./json.js";
import { queryString } from "./router.js";
import { Store, useStore } from "./store.js";
import { useEffect, useState } from "./ui.js";

const INTERVAL_MS = 2000;
const TIMEOUT_MS = 30_000;
// After a slow answer, polling waits this many times as long, so that it never loads the broker.
const BACKOFF_FACTOR = 10;
// These routes are asked for `unknown=null`, or they would give 0 for a queue that is down.
const COUNTS_MESSAGES = /^(queues|exchanges|map)\b/;

export const isPaused = new Store(false);
const isHidden = new Store(document.hidden);
document.addEventListener("visibilitychange", () => isHidden.set(document.hidden));

/**
 * Returns `{data, error, isStale}`. While another query of the same target is on its way, or the
 * broker is away, the earlier data stays. With no target it asks nothing; with `every: 0`, once.
 * A change of `again` makes it ask at once, even while updates are paused.
 */
export function useApi(target, given, { every = INTERVAL_MS, body, again } = {}) {
  const query = COUNTS_MESSAGES.test(target) ? { ...given, unknown: "null" } : given;
  const [answer, setAnswer] = useState({});
  const request = `${target}${queryString(query)} ${toJson(body)} ${again}`;
  const isResting = [useStore(isPaused), useStore(isHidden)].some(Boolean);
  const repeats = every > 0 && !isResting;

  useEffect(() => {
    if (!target) return;
    const ending = new AbortController();
    let timer;
    async function poll() {
      const began = performance.now();
      const signal = AbortSignal.any([ending.signal, AbortSignal.timeout(TIMEOUT_MS)]);
      const result = await ask(body ? "POST" : "GET", target, { query, body, signal }).then(
        (data) => ({ data }),
        (error) => ({ error }),
      );
      if (ending.signal.aborted) return;
      const isAway = result.error?.status === 0;
      setAnswer((earlier) => {
        const data = isAway && earlier.request === request ? earlier.data : undefined;
        return { target, request, data, ...result };
      });
      const rest = Math.min(BACKOFF_FACTOR * (performance.now() - began), TIMEOUT_MS);
      if (isAway) timer = setTimeout(poll, INTERVAL_MS);
      else if (repeats) timer = setTimeout(poll, Math.max(every, rest));
    }
    poll();
    return () => {
      ending.abort();
      clearTimeout(timer);
    };
  }, [request, repeats, useStore(revision)]);

  return answer.target === target ? { ...answer, isStale: answer.request !== request } : {};
}
