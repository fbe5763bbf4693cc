// Offers to send a queue's dead letters back, if that would take any of them somewhere.
import { MoveMessages } from "../forms/move.js";
import { queuePath } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { html } from "../lib/ui.js";
import { Button } from "./basics.js";
import { openDialog } from "./dialog.js";

/** The Send back button. Its request reads the queue, so it repeats only when `again` changes. */
export function SendBack({ queue, again }) {
  const source = `${queuePath(queue)}/dead-letters`;
  const origins = useApi(source, {}, { every: 0, again }).data?.origins ?? [];
  const has = (wanted) => origins.some(({ state }) => state === wanted);
  if (has("ok")) {
    return html`
      <${Button} icon="back" tone="filled" onClick=${() => openDialog(MoveMessages, { queue, sendsBack: true })}>
        ${t("Send back…")}<//>`;
  }
  if (!origins.length) return null;
  return html`<small>${
    has("cycles")
      ? t("Sent back, these dead letters would only return here. Move can take them elsewhere.")
      : t("The queue that these dead letters died in is gone. Move can take them elsewhere.")
  }</small>`;
}
