// A change that the broker describes first, and refuses if it would then destroy more.
import { ask, change } from "./api.js";
import { t } from "./i18n.js";
import { toJson } from "./json.js";
import { useRequest } from "./request.js";
import { useState } from "./ui.js";

const TYPING_MS = 250;
const MESSAGE_TOTALS = /^(messages|dead_lettered):/;

export const dryRun = (method, target, options) => ask(method, `dry-run/${target}`, options);

const removedBy = ({ totals }) => totals.messages + totals.dead_lettered;
const destroys = (impact) => removedBy(impact) > 0 || impact.totals.unknown > 0;

/** For a form that was sent before its dry run had answered: throws if there is a warning to read. */
export function requireHarmless(impact, isExpected = () => false) {
  const warns = impact.notes.some((note) => note.severity === "warning" && !isExpected(note));
  if (warns || destroys(impact)) {
    throw new Error(t("Nothing was done yet. Read what would happen, then confirm."));
  }
}

/**
 * Runs the request dry, once for each target and body; with no target, not at all. The count stays
 * as it was shown, so that it cannot change under a click. `commit` makes the real request, and
 * gives what that removed. `first` is the answer of a dry run that was made already.
 */
export function useImpact(method, target, { body, query, first, isExpected } = {}) {
  const load = (signal) => dryRun(method, target, { body, query, signal });
  const key = target && `${target} ${toJson(body)}`;
  const { data, error, put } = useRequest(key, load, { delayMs: TYPING_MS, first });
  const [hasGrown, setGrown] = useState(false);
  const [takesArrivals, setTakesArrivals] = useState(false);

  async function shown() {
    if (data) return data;
    const impact = await load();
    put(impact);
    requireHarmless(impact, isExpected);
    return impact;
  }
  async function commit(headers) {
    const impact = await shown();
    const limits = impact.at_most.split(",");
    const atMost = limits.filter((limit) => !(takesArrivals && MESSAGE_TOTALS.test(limit))).join();
    try {
      return await change(method, target, body, { headers, query: { ...query, at_most: atMost } });
    } catch (failure) {
      if (failure.code === "grown") {
        put(failure.impact);
        if (removedBy(failure.impact) > removedBy(impact)) setGrown(true);
      }
      throw failure;
    }
  }
  const arrivals = hasGrown && { value: takesArrivals, onChange: setTakesArrivals };
  return { data, error, commit, arrivals, destroys: Boolean(data && destroys(data)) };
}

/** A note for what was done, with what it cost. */
export function withLosses(done, { totals: { messages, unknown, dead_lettered: moved } }) {
  const costs = [
    messages > 0 && t("{count} {count|message was|messages were} discarded.", { count: messages }),
    moved > 0 && t("{count} {count|message was|messages were} dead-lettered.", { count: moved }),
    unknown > 0 && t("How many messages were lost in all is not known."),
  ];
  return [done, ...costs].filter(Boolean).join(" ");
}
