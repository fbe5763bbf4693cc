// Who has the most ready messages in a queue that delivers to its tenants in turn.

import { count } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { html } from "../lib/ui.js";
import { Card } from "./basics.js";

export function Tenants({ tenants }) {
  const { header, top, messages_unindexed: unindexed } = tenants;
  return html`
    <${Card} title=${t("Who has the most")}>
      <p class="faint">
        ${t("Tenants with ready messages, by the header “{header}”: {count}", { header, count: tenants.count })}
      </p>
      <dl class="counts">
        ${top.map(
          ({ name, messages_ready: ready }) => html`
          <div>
            <dt class=${name === null ? "faint" : "name"}>${name ?? t("Without the header")}</dt>
            <dd>${count(ready)}</dd>
          </div>`,
        )}
        ${
          unindexed > 0 &&
          html`<div><dt class="faint">${t("Not counted yet")}</dt><dd>${count(unindexed)}</dd></div>`
        }
      </dl>
    <//>`;
}
