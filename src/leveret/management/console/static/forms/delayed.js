// Cancelling the delayed messages that have one ID.
import { path } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { html } from "../lib/ui.js";
import { Removal } from "../parts/impact.js";

/** `source` is the path of the queue or the exchange that holds them. */
export const CancelDelayed = ({ source, id }) => html`
  <${Removal} target=${source + path`/delayed/${id}`} verb=${t("Discard message")}
    title=${t("Cancel the delayed message “{id}”?", { id })} done=${t("“{id}” was cancelled.", { id })}>
    <p>${t("Every waiting message with this ID is discarded, and will never be delivered.")}</p>
  <//>`;
