// One request for a form, whose answer must not change while the user decides.
import { useEffect, useRef, useState } from "./ui.js";

const TYPING_MS = 250;

/**
 * Calls `load(signal)` once for each `key` that is not empty: at once for the first, and for later
 * ones when the typing pauses. Gives `{data, error}` of the present key, `reload`, and `put`, which
 * replaces the data. `first` is the first key's data, if the caller has it already.
 */
export function useRequest(key, load, { first } = {}) {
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
    const delay = isFirst.current ? 0 : TYPING_MS;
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
