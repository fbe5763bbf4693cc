// The links of an AMQP 1.0 connection, of all its sessions.
import { path } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { toJson } from "../lib/json.js";
import { useApi } from "../lib/polling.js";
import { html } from "../lib/ui.js";
import { Card, Features } from "../parts/basics.js";
import { queueLink } from "../parts/links.js";
import { figureColumn } from "../parts/table.js";
import { code } from "../parts/values.js";
import { FirstRows } from "./consumers.js";

const NAME = { title: t("Link"), cell: (link) => code(link.link_name) };
const CHANNEL = figureColumn(t("Channel"), "channel", { isMinor: true });
const CREDIT = figureColumn(t("Credit"), "credit");
const TRANSFERRED = figureColumn(t("Messages"), "delivery_count", { isMinor: true });

const INCOMING = [
  NAME,
  {
    title: t("Target"),
    cell: ({ target_address: address }) => (address ? code(address) : t("Anonymous")),
  },
  CHANNEL,
  TRANSFERRED,
  CREDIT,
  figureColumn(t("Unconfirmed"), "unconfirmed_messages"),
];

const features = (link) =>
  html`<${Features} titles=${[
    link.send_settled && t("Auto-ack"),
    ...link.filter.map(({ name, value }) => `${name}: ${toJson(value)}`),
  ]} />`;

const OUTGOING = [
  NAME,
  { title: t("Source"), cell: (link) => code(link.source_address) },
  {
    title: t("Queue"),
    cell: (link) => link.queue_name && queueLink(link.vhost, link.queue_name),
    isMinor: true,
  },
  { title: t("Features"), cell: features, isMinor: true },
  CHANNEL,
  TRANSFERRED,
  CREDIT,
];

export function SessionLinks({ connection: { name, vhost } }) {
  const { data: sessions = [] } = useApi(path`connections/${name}/sessions`);
  const card = (title, columns, field) => {
    const rows = sessions.flatMap(({ channel_number: channel, [field]: links }) =>
      links.map((link) => ({ ...link, name: `${channel} ${link.handle}`, channel, vhost })),
    );
    return (
      rows.length > 0 &&
      html`<${Card} isFlush title=${title}><${FirstRows} columns=${columns} rows=${rows} /><//>`
    );
  };
  return html`
    ${card(t("Links from the client"), INCOMING, "incoming_links")}
    ${card(t("Links to the client"), OUTGOING, "outgoing_links")}`;
}
