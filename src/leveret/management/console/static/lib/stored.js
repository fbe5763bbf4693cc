// Saving an object without overwriting what the form never showed.
import { ask, change, read } from "./api.js";
import { t } from "./i18n.js";
import { useRequest } from "./request.js";

/** The headers of a PUT that must not replace anything. */
const ONLY_NEW = { "If-None-Match": "*" };

/** Names the object in a refusal to replace it. */
function withName(error, name) {
  if (error.code !== "already_exists" || !name) return error;
  return Object.assign(error, { field: "name", message: t("“{name}” already exists.", { name }) });
}

export const create = (target, name, body) =>
  change("PUT", target, body, { headers: ONLY_NEW }).catch((error) => {
    throw withName(error, name);
  });

/**
 * Reads the object at `target` as a form opens; with no target, the form is for a new one.
 * `save(request, name)` calls `request` with the headers that make the broker refuse a stale form.
 * If the object may not exist yet, give `exists`, which is asked before it is read.
 */
export function useStored(target, { key = target, exists } = {}) {
  const load = async (signal) =>
    !exists || (await exists(signal)) ? read(target, signal) : { value: null };
  const { data, error, reload } = useRequest(target && key, load);
  async function save(request, name) {
    try {
      return await request(data?.version ? { "If-Match": data.version } : ONLY_NEW);
    } catch (failure) {
      if (!target) throw withName(failure, name);
      if (!["changed", "already_exists"].includes(failure.code)) throw failure;
      await reload();
      throw new Error(
        t(
          "It has been changed since this form was opened, so nothing was saved. The form now shows the present values, with your edits where they do not clash.",
        ),
      );
    }
  }
  return { value: data?.value, error, isReady: !target || Boolean(data), save };
}

/** Finds a name in one of the API's lists: the item, null if absent, undefined while asking. */
export function useNamed(list, name, columns = "name") {
  const find = async (signal) => {
    const whole = `^${name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")}$`;
    const query = { name: whole, use_regex: true, columns };
    const similar = await ask("GET", list, { query, signal }); // It ignores case.
    return similar.find((each) => each.name === name) ?? null;
  };
  return useRequest(list && name && `${list} ${name}`, find).data;
}
