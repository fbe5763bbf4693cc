// Closing a client's connection.
import { path } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Removal } from "../parts/impact.js";

export function CloseConnection({ name }) {
  const target = path`connections/${name}`;
  const { data } = useApi(`${target}/channels`, { columns: "messages_unacknowledged" });
  const count = data?.reduce((sum, channel) => sum + channel.messages_unacknowledged, 0);
  return html`
    <${Removal} target=${target} own="connections" headers=${{ "X-Reason": "Closed from the web console" }}
      title=${t("Close this connection?")} verb=${t("Close connection")}
      done=${t("The connection was closed.")} leadsTo=${href(["connections"])}>
      ${data && html`<p>${t("{count} unacknowledged {count|message is|messages are} requeued, if {count|its|their} queue stays. The client may connect again.", { count })}</p>`}
    <//>`;
}
