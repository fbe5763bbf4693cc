// One request for a form, whose answer must not change while the user decides.
import { useEffect, useRef, useState } from "./ui.js";

/**
 * Calls `load(signal)` once for each `key`, and not for an empty one. Gives `{data, error}` of the
 * present key alone, `reload`, and `put`, which replaces the data.
 */
export function useRequest(key, load, { delayMs = 0, first } = {}) {
  const [answer, setAnswer] = useState(first ? { key, data: first } : {});
  const isFirst = useRef(true);
  async function reload(signal) {
    const result = await load(signal).then(
      (data) => ({ data }),
      (error) => ({ error }),
    );
    if (!signal?.aborted) setAnswer({ key, ...result });
  }
  useEffect(() => {
    const delay = isFirst.current ? 0 : delayMs;
    isFirst.current = false;
    if (!key || answer.key === key) return;
    const ending = new AbortController();
    const timer = setTimeout(reload, delay, ending.signal);
    return () => {
      clearTimeout(timer);
      ending.abort();
    };
  }, [key]);
  const put = (data) => setAnswer({ key, data });
  return { ...(answer.key === key && answer), reload, put };
}
