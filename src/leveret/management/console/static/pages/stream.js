// The tabs that only a stream's page has: its readers, its publishers and its messages.
import { DeleteOffset, ForgetPublisher, SetOffset } from "../forms/stream.js";
import { path, queuePath, revision } from "../lib/api.js";
import { count, moment } from "../lib/format.js";
import { t, visible } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { go, href, setQuery, useRoute } from "../lib/router.js";
import { html, useState } from "../lib/ui.js";
import { Button, Card, Empty, Features, Loaded } from "../parts/basics.js";
import { openDialog } from "../parts/dialog.js";
import { channelLink, connectionLink } from "../parts/links.js";
import { List } from "../parts/list.js";
import { Message } from "../parts/message.js";
import { PAGE_SIZE, SHOWN_BYTES, wholeBody } from "../parts/message-list.js";
import { actionsColumn, figureColumn, NODE_COLUMN } from "../parts/table.js";

const named = (name) => html`<span class="name">${visible(name)}</span>`;
const NAME_COLUMN = { title: t("Name"), sort: "name", cell: (row) => named(row.name) };
const nodeColumn = (field) => ({
  ...NODE_COLUMN,
  sort: `${field}.node`,
  cell: (row) => row[field].node,
});

const READER_COLUMNS = [
  {
    ...NAME_COLUMN,
    cell: ({ name, consumer_tag: tag, activity_status: status }) =>
      html`${named(name || tag)} <${Features} titles=${[
        status === "waiting" && t("Standby"),
        status === "single_active" && t("Active in its group"),
      ]} />`,
  },
  {
    title: t("Channel"),
    sort: "channel_details.name",
    cell: (row) => channelLink(row.channel_details),
    isMinor: true,
  },
  { title: t("Protocol"), sort: "protocol", cell: (row) => row.protocol, isMinor: true },
  nodeColumn("channel_details"),
  figureColumn(t("Unacked"), "messages_unacknowledged", { isMinor: true }),
  figureColumn(t("Next offset"), "next_offset"),
  figureColumn(t("Lag"), "lag"),
];

const PUBLISHER_COLUMNS = [
  {
    title: t("Connection"),
    sort: "connection_details.name",
    cell: (row) => connectionLink(row.connection_details),
  },
  { title: t("Name"), sort: "reference", cell: (row) => named(row.reference) },
  nodeColumn("connection_details"),
  figureColumn(t("Published"), "published"),
  figureColumn(t("Confirmed"), "confirmed", { isMinor: true }),
  figureColumn(t("Refused"), "errored", { isMinor: true }),
];

const messagesAt = ({ vhost, name }, start) => href(["queues", vhost, name, "messages"], { start });

export function Readers({ queue, may }) {
  const columns = [
    NAME_COLUMN,
    figureColumn(t("Group members"), "group_members", { isMinor: true }),
    figureColumn(t("Offset"), "offset"),
    figureColumn(t("Lag"), "lag"),
    actionsColumn(({ name, offset, lag }) => [
      lag > 0 && [t("See next"), () => go(messagesAt(queue, `${BigInt(offset) + 1n}`))],
      [t("Set…"), () => openDialog(SetOffset, { queue, name })],
      [t("Delete…"), () => openDialog(DeleteOffset, { queue, name })],
    ]),
  ];
  return html`
    <${List} title=${t("Readers")} source="${queuePath(queue)}/readers" columns=${READER_COLUMNS}
      empty=${html`<${Empty} title=${t("Nobody is reading")} />`} />
    ${
      may.read &&
      html`<${List} title=${t("Stored offsets")} source="${queuePath(queue)}/offsets" prefix="offsets_"
        columns=${columns} empty=${html`<${Empty} title=${t("No offset is stored")} />`} />`
    }`;
}

export function Publishers({ queue, may }) {
  const columns = [
    NAME_COLUMN,
    figureColumn(t("Highest id"), "sequence"),
    may.write &&
      actionsColumn(({ name }) => [[t("Forget…"), () => openDialog(ForgetPublisher, { queue, name })]]),
  ].filter(Boolean);
  return html`
    <${List} title=${t("Connected over the stream protocol")} columns=${PUBLISHER_COLUMNS}
      source=${path`stream/publishers/${queue.vhost}/${queue.name}`}
      empty=${html`<${Empty} title=${t("No stream client is publishing")} />`} />
    ${
      may.read &&
      html`<${List} title=${t("Names remembered for de-duplication")} prefix="names_"
        source="${queuePath(queue)}/publishers" columns=${columns}
        empty=${html`<${Empty} title=${t("No publisher has given a name")} />`} />`
    }`;
}

function Seek({ start }) {
  const [text, setText] = useState(start);
  function submit(event) {
    event.preventDefault();
    setQuery({ start: text.trim() });
    revision.set(revision.value + 1);
  }
  const pick = ({ target }) => target.value && setText(new Date(target.value).toISOString());
  return html`
    <form class="toolbar seek" onSubmit=${submit}>
      <input aria-label=${t("Offset, age or time")} placeholder=${t("Offset, age or time")} spellcheck=${false}
        value=${text} onInput=${(event) => setText(event.target.value)} />
      <input type="datetime-local" step="1" aria-label=${t("Pick a time")} onChange=${pick} />
      <button type="submit" class="button">${t("Show")}</button>
      <p>${t("Looking moves no reader and no stored offset.")}</p>
    </form>`;
}

/** Pages through a stream from any point. A page is read once, so that it holds still. */
export function StreamMessages({ queue }) {
  const { start = "" } = useRoute().query;
  const source = `${queuePath(queue)}/messages`;
  const query = { start: start || "first", count: PAGE_SIZE, truncate: SHOWN_BYTES, typed: true };
  const answer = useApi(source, query, { every: 0 });
  const [oldest, newest] = [queue.first_offset, queue.committed_offset].map(Number);
  const first = Number(answer.data?.[0]?.stream_offset ?? newest + 1);
  const last = Number(answer.data?.at(-1)?.stream_offset ?? newest);
  const jump = (title, offset, isUseful) => html`
    <${Button} tone="small" disabled=${!isUseful}
      onClick=${() => setQuery({ start: `${Math.max(offset, oldest)}` })}>${title}<//>`;
  const item = (message, index) => html`
    <${Message} key=${message.stream_offset} vhost=${queue.vhost} message=${message}
      position=${message.stream_offset} startsOpen=${index === 0}
      action=${html`<small>${t("Written {time}", { time: moment(message.written_at) })}</small>`}
      fetchWhole=${() => wholeBody(source, { start: `${message.stream_offset}` }, message)} />`;
  return html`
    <${Card} isFlush>
      <h2 class="unseen">${t("Messages")}</h2>
      <${Seek} key=${start} start=${start} />
      <${Loaded} answer=${answer}>${(messages) =>
        messages.length
          ? html`<div aria-busy=${answer.isStale}>${messages.map(item)}</div>`
          : html`<${Empty} icon="queues" title=${t("No message from here on")} />`}<//>
      <nav class="toolbar" aria-label=${t("Pages")}>
        <p>${newest >= oldest && t("The stream has offsets {first} to {last}.", { first: count(oldest), last: count(newest) })}</p>
        ${jump(t("Oldest"), oldest, first > oldest)}
        ${jump(t("Earlier"), first - PAGE_SIZE, first > oldest)}
        ${jump(t("Later"), last + 1, last < newest)}
        ${jump(t("Newest"), newest - PAGE_SIZE + 1, last < newest)}
      </nav>
    <//>`;
}
