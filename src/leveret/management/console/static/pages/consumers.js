import { queuePath, within } from "../lib/api.js";
import { count } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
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

const HOLDER_COLUMNS = [
  { title: t("Channel"), cell: (row) => channelLink(row.channel_details) },
  {
    title: t("Taken by"),
    cell: ({ via, consumer_tag: tag }) =>
      via === "get" ? code("basic.get") : html`${t("A cancelled consumer")} ${code(tag)}`,
  },
  figureColumn(t("Unacked"), "messages"),
];

/** The channels that hold a queue's messages through basic.get or a cancelled consumer. */
export function OtherHolders({ queue }) {
  const { data = [] } = useApi(queue.messages_unacknowledged > 0 && `${queuePath(queue)}/holders`);
  const others = data.filter(({ via }) => via !== "consumer");
  return (
    others.length > 0 &&
    html`
    <${Card} isFlush title=${t("Held without a consumer")}>
      <p class="faint">${t("These messages return to the queue when their channel closes.")}</p>
      <${FirstRows} columns=${HOLDER_COLUMNS} rows=${others} />
    <//>`
  );
}

export const FirstRows = ({ columns, rows }) => html`
  <${Table} columns=${columns} rows=${rows.slice(0, ROWS_MAX)} />
  ${
    rows.length > ROWS_MAX &&
    html`
    <footer class="pager">${t("{first}–{last} of {total}", { first: 1, last: ROWS_MAX, total: rows.length })}</footer>`
  }`;

const NoConsumers = () => html`<${Empty} icon="consumers" title=${t("No consumers")}>
  ${t("A consumer appears here while a client is subscribed to a queue.")}<//>`;

/** A table of consumers. If it cannot show all, it shows those that hold the most messages. */
export function ConsumerTable({ title, consumers }) {
  const byUnacked = (a, b) => b.messages_unacknowledged - a.messages_unacknowledged;
  const rows = consumers.length > ROWS_MAX ? consumers.toSorted(byUnacked) : consumers;
  return html`
    <${Card} isFlush title=${title}>
      ${rows.length ? html`<${FirstRows} columns=${COLUMNS} rows=${rows} />` : html`<${NoConsumers} />`}
    <//>`;
}

export const Consumers = () => html`
  <${Page} title=${t("Consumers")}>
    <${List} source=${(vhost) => within("consumers", vhost)} columns=${COLUMNS} empty=${html`<${NoConsumers} />`} />
  <//>`;
