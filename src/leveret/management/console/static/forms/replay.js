// The dialog that replays messages from a queue's history.
import { change, path, queuePath } from "../lib/api.js";
import { useForm } from "../lib/form.js";
import { t } from "../lib/i18n.js";
import { useImpact } from "../lib/impact.js";
import { toJson } from "../lib/json.js";
import { html } from "../lib/ui.js";
import { Notice } from "../parts/basics.js";
import { Dialog } from "../parts/dialog.js";
import { NameField, SelectField, TextField, useSettled } from "../parts/fields.js";
import { Notes } from "../parts/impact.js";
import { OUTCOMES } from "../parts/message.js";

const TIME_HELP = t("An age such as 2h, or a time such as 2026-05-01T12:00Z.");

function outcomeOf({ replayed, remaining, problem }) {
  const done = t("{count} {count|message was|messages were} replayed.", { count: replayed });
  if (!problem) return done;
  return [`${done} ${t("{remaining} more were not: {problem}", { remaining, problem })}`, "error"];
}

/** With `where`, it replays what a search has found. Without, it asks which messages. */
export function ReplayMessages({ queue, where }) {
  const [form, field] = useForm({ state: "", since: "", until: "", filter: "", destination: "" });
  const { destination, ...keys } = form;
  const given = Object.entries(keys).filter(([, value]) => value.trim());
  const typed = toJson({ where: where ?? Object.fromEntries(given), destination: destination || null });
  const settled = useSettled(typed);
  const [target, body] = [`${queuePath(queue)}/replay`, JSON.parse(settled)];
  const { data, error } = useImpact("POST", target, { body });
  const submit = async () => outcomeOf(await change("POST", target, { ...body, count: data.matched }));
  return html`
    <${Dialog} title=${t("Replay messages of “{name}”", queue)} verb=${t("Replay messages")}
      isReady=${data?.matched > 0 && settled === typed} obstacle=${error} onSubmit=${submit}
      pinned=${
        data &&
        html`<${Notice}>${t("{count} {count|message|messages} will be enqueued again, in the first order.", { count: data.matched })}<//>`
      }>
      ${
        !where &&
        html`
        <${SelectField} label=${t("How they left")} options=${[["", t("In any way")], ...OUTCOMES]} ...${field("state")} />
        <${TextField} label=${t("Left since")} help=${TIME_HELP} ...${field("since")} />
        <${TextField} label=${t("Left until")} ...${field("until")} />
        <${TextField} label=${t("Only those that match")} placeholder="region = 'emea'" ...${field("filter")} />`
      }
      <${NameField} source=${path`queues/${queue.vhost}`} kind="queue" label=${t("To the queue")}
        placeholder=${queue.name} ...${field("destination")} />
      ${data && html`<${Notes} notes=${data.notes} />`}
    <//>`;
}
