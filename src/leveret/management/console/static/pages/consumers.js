import { within } from "../lib/api.js";
import { count } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { html } from "../lib/ui.js";
import { Card, Empty, Features, Page } from "../parts/basics.js";
import { channelLink, queueLink } from "../parts/links.js";
import { List } from "../parts/list.js";
import { figureColumn, Table } from "../parts/table.js";
import { code, pairsText } from "../parts/values.js";

const ROWS_MAX = 200;

export const prefetchText = (prefetch) => (prefetch ? count(prefetch) : t("No limit"));

const features = (consumer) =>
  html`<${Features} titles=${[
    !consumer.active && t("Standby"),
    !consumer.ack_required && t("Auto-ack"),
    consumer.exclusive && t("Exclusive"),
    ...pairsText(consumer.arguments),
  ]} />`;

const COLUMNS = [
  {
    title: t("Queue"),
    sort: "queue.name",
    cell: ({ queue }) => queueLink(queue.vhost, queue.name),
  },
  {
    title: t("Consumer tag"),
    sort: "consumer_tag",
    cell: (row) => code(row.consumer_tag),
    isMinor: true,
  },
  {
    title: t("Channel"),
    sort: "channel_details.name",
    cell: (row) => channelLink(row.channel_details),
  },
  { title: t("Features"), cell: features, isMinor: true },
  figureColumn(t("Unacked"), "messages_unacknowledged"),
  figureColumn(t("Prefetch"), "prefetch_count", { format: prefetchText, isMinor: true }),
];

const NoConsumers = () => html`<${Empty} icon="consumers" title=${t("No consumers")}>
  ${t("A consumer appears here while a client is subscribed to a queue.")}<//>`;

export const ConsumerTable = ({ title, consumers }) => html`
  <${Card} isFlush title=${title}>
    ${
      consumers.length
        ? html`<${Table} columns=${COLUMNS} rows=${consumers.slice(0, ROWS_MAX)} />`
        : html`<${NoConsumers} />`
    }
    ${
      consumers.length > ROWS_MAX &&
      html`
      <footer class="pager">${t("{first}–{last} of {total}", { first: 1, last: ROWS_MAX, total: consumers.length })}</footer>`
    }
  <//>`;

export const Consumers = () => html`
  <${Page} title=${t("Consumers")}>
    <${List} source=${(vhost) => within("consumers", vhost)} columns=${COLUMNS} empty=${html`<${NoConsumers} />`} />
  <//>`;
