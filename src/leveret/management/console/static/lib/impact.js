// Dry runs: the broker describes a change first, and refuses it if it would then destroy more.
import { ask, change } from "./api.js";
import { t } from "./i18n.js";
import { toJson } from "./json.js";
import { useRequest } from "./request.js";
import { useState } from "./ui.js";

const MESSAGE_TOTALS = /^(messages|dead_lettered):/;

export const dryRun = (method, target, options) => ask(method, `dry-run/${target}`, options);

const removedBy = ({ totals }) => totals.messages + totals.dead_lettered;
const destroys = (impact) => removedBy(impact) > 0 || impact.totals.unknown > 0;

/** Throws if a dry run has a loss or a warning. Use it if the user has not seen the dry run. */
export function requireHarmless(impact, isExpected = () => false) {
  const warns = impact.notes.some((note) => note.severity === "warning" && !isExpected(note));
  if (warns || destroys(impact)) {
    throw new Error(t("Nothing was done yet. Read what would happen, then confirm."));
  }
}

/**
 * Makes a request's dry run, once for each target and body, and not without a target. The counts
 * are never refreshed, so they cannot change under a click. `commit` makes the real request,
 * bounded by those counts, and returns what it removed. `first` is the answer of a dry run that was
 * made already.
 */
export function useImpact(method, target, { body, query, first, isExpected } = {}) {
  const load = (signal) => dryRun(method, target, { body, query, signal });
  const key = target && `${target} ${toJson(body)}`;
  const { data, error, put } = useRequest(key, load, { first });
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

/** Adds to the success message `done` how many messages were discarded or dead-lettered. */
export function withLosses(done, { totals: { messages, unknown, dead_lettered: moved } }) {
  const costs = [
    messages > 0 && t("{count} {count|message was|messages were} discarded.", { count: messages }),
    moved > 0 && t("{count} {count|message was|messages were} dead-lettered.", { count: moved }),
    unknown > 0 && t("How many messages were lost in all is not known."),
  ];
  return [done, ...costs].filter(Boolean).join(" ");
}
