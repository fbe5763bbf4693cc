import { CloseConnection } from "../forms/connection.js";
import { path } from "../lib/api.js";
import { byteRate, bytes, duration, moment } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { useUser } from "../lib/user.js";
import { Badge, Button, Card, Empty, Facts, Loaded, Page } from "../parts/basics.js";
import { Chart, line, useSamples } from "../parts/chart.js";
import { openDialog } from "../parts/dialog.js";
import { connectionLink, userLink, vhostLink } from "../parts/links.js";
import { List } from "../parts/list.js";
import { figureColumn, NODE_COLUMN, RATE, VHOST_COLUMN } from "../parts/table.js";
import { Values } from "../parts/values.js";
import { ChannelList } from "./channels.js";
import { SessionLinks } from "./sessions.js";

const STATES = {
  running: ["good", t("Running")],
  flow: ["warning", t("Throttled")],
  blocked: ["error", t("Blocked")],
  blocking: ["warning", t("May not publish")],
};

function state(connection) {
  const [tone, title] = STATES[connection.state] ?? ["", connection.state];
  return html`<${Badge} tone=${tone}>${title}<//>`;
}

const protocol = (row) =>
  html`${row.protocol} ${row.ssl && html`<${Badge} tone="outline">TLS<//>`}`;

const naming = ({ name, user, user_provided_name: given }) =>
  html`${connectionLink({ name, user }, given || name)}${given && html`<small>${name}</small>`}`;

const COLUMNS = [
  { title: t("Connection"), sort: "display_name", cell: naming },
  VHOST_COLUMN,
  NODE_COLUMN,
  { title: t("User"), sort: "user", cell: (row) => userLink(row.user), isMinor: true },
  { title: t("Protocol"), sort: "protocol", cell: protocol, isMinor: true },
  { title: t("Status"), sort: "state", cell: state },
  figureColumn(t("Channels"), "channels", { isMinor: true }),
  figureColumn(t("From client"), "recv_oct_details.rate", { ...RATE, format: byteRate }),
  figureColumn(t("To client"), "send_oct_details.rate", { ...RATE, format: byteRate }),
];

export const Connections = () => html`
  <${Page} title=${t("Connections")}>
    <${List} source=${(vhost) => (vhost ? path`vhosts/${vhost}/connections` : "connections")}
      columns=${COLUMNS} showsAllHosts
      empty=${html`<${Empty} icon="connections" title=${t("No connections")}>
        ${t("Clients of every protocol appear here while they are connected.")}<//>`} />
  <//>`;

function Particulars({ connection }) {
  const { capabilities, ...properties } = connection.client_properties;
  return html`
    <${Card} title=${t("Details")}>
      <${Facts} facts=${[
        [t("Client address"), `${connection.peer_host}:${connection.peer_port}`],
        [t("Virtual host"), vhostLink(connection.vhost)],
        [t("User"), userLink(connection.user)],
        [t("Container id"), connection.container_id],
        [t("Authentication"), connection.auth_mechanism],
        [t("Connected"), moment(connection.connected_at)],
        [t("Heartbeat"), connection.timeout ? duration(connection.timeout * 1000) : t("Off")],
        [t("Largest frame"), connection.frame_max > 0 && bytes(connection.frame_max)],
        ["TLS", connection.ssl && `${connection.ssl_protocol}, ${connection.ssl_cipher}`],
        [t("Certificate"), connection.peer_cert_subject],
      ]} />
      <${Values} title=${t("Client properties")} table=${properties} />
    <//>`;
}

export function Connection({ name }) {
  const answer = useApi(path`connections/${name}`, useSamples("data_rates"));
  const connection = answer.data;
  const user = useUser();
  const mayClose = connection && (user.administers || user.name === connection.user);
  return html`
    <${Page} title=${connection?.user_provided_name || name} parent=${[href(["connections"]), t("Connections")]}
      summary=${connection && html`${state(connection)}${protocol(connection)}`}
      actions=${
        mayClose &&
        html`<${Button} tone="danger" onClick=${() => openDialog(CloseConnection, { name })}>
        ${t("Close…")}<//>`
      }>
      <${Loaded} answer=${answer}>${() => html`
        <div class="columns">
          <${Chart} isRate title=${t("Traffic")} format=${byteRate} lines=${[
            line(connection, "recv_oct", t("From client"), "blue"),
            line(connection, "send_oct", t("To client"), "green"),
          ]} />
          <${Particulars} connection=${connection} />
        </div>
        <${ChannelList} title=${t("Channels")} source=${path`connections/${name}/channels`} />
        ${"container_id" in connection && html`<${SessionLinks} connection=${connection} />`}`}
      <//>
    <//>`;
}
