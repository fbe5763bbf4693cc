// The dialogs that truncate a stream, and change the names that it remembers.
import { path, queuePath } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { useImpact, withLosses } from "../lib/impact.js";
import { html, useState } from "../lib/ui.js";
import { Dialog } from "../parts/dialog.js";
import { TextField, useSettled } from "../parts/fields.js";
import { Removal, SideEffects, warningOf } from "../parts/impact.js";

const POINT_HELP = t("An offset, first, next, an age such as 2h, or a time such as 2026-05-01T12:00Z.");

const offsetPath = (queue, name) => `${queuePath(queue)}/${path`offsets/${name}`}`;

/** A dialog that asks for a point in the stream, and shows the dry run for it. */
function AtPoint({ method, target, field, label, done, ...dialog }) {
  const [text, setText] = useState("");
  const point = useSettled(text.trim());
  const answer = useImpact(method, point && target, { body: { [field]: point } });
  const isReady = Boolean(point && answer.data) && point === text.trim();
  return html`
    <${Dialog} isReady=${isReady} obstacle=${answer.error} ...${warningOf(answer)} ...${dialog}
      onSubmit=${async () => withLosses(done, await answer.commit())}>
      <${TextField} required name=${field} label=${label} help=${POINT_HELP} value=${text} onChange=${setText} />
      <${SideEffects} answer=${answer} />
    <//>`;
}

export const TruncateStream = ({ queue }) => html`
  <${AtPoint} method="POST" target="${queuePath(queue)}/truncate" field="before"
    title=${t("Truncate the stream “{name}”", queue)} label=${t("Discard the messages before")}
    verb=${t("Truncate stream")} done=${t("The stream “{name}” was truncated.", queue)} />`;

export const SetOffset = ({ queue, name }) => html`
  <${AtPoint} method="PUT" target=${offsetPath(queue, name)} field="start"
    title=${t("Move the stored offset of “{name}”", { name })} label=${t("Resume at")}
    verb=${t("Store offset")} done=${t("The offset of “{name}” was stored.", { name })} />`;

export const DeleteOffset = ({ queue, name }) => html`
  <${Removal} isQuiet target=${offsetPath(queue, name)} verb=${t("Delete offset")}
    title=${t("Delete the stored offset of “{name}”?", { name })}
    done=${t("The stream has forgotten “{name}”.", { name })} />`;

export const ForgetPublisher = ({ queue, name }) => html`
  <${Removal} isQuiet target="${queuePath(queue)}/${path`publishers/${name}`}" verb=${t("Forget publisher")}
    title=${t("Forget the publisher “{name}”?", { name })}
    done=${t("The stream has forgotten “{name}”.", { name })} />`;
