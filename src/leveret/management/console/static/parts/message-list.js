// Pages through ready or delayed messages. Browsing does not consume or change them.
import { CancelDelayed } from "../forms/delayed.js";
import { get, revision } from "../lib/api.js";
import { bytesOf } from "../lib/bytes.js";
import { clock } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { toJson } from "../lib/json.js";
import { useApi } from "../lib/polling.js";
import { go, href, setQuery, useRoute } from "../lib/router.js";
import { html, useEffect, useMemo, useState } from "../lib/ui.js";
import { Button, Card, Empty, Loaded, Notice } from "./basics.js";
import { openDialog } from "./dialog.js";
import { LazyInput, Pager } from "./list.js";
import { Message } from "./message.js";
import { MessageActions } from "./message-actions.js";
import { SendBack } from "./send-back.js";

export const PAGE_SIZE = 20;
const SORTED_MAX = 10_000; // Of delayed or parked messages. A search lists the rest.
export const SHOWN_BYTES = 64 << 10;
export const DOWNLOAD_BYTES_MAX = 32 << 20;

/** Fetches a message again, from the `place` in the list at which it was `seen`. */
export async function wholeBody(source, place, seen) {
  if (seen.payload_bytes > DOWNLOAD_BYTES_MAX) {
    throw new Error(t("A body over 32 MiB can only be consumed, not downloaded."));
  }
  const query = { ...place, count: 1, truncate: DOWNLOAD_BYTES_MAX, encoding: "base64" };
  const [found] = await get(source, query);
  const body = found && bytesOf(found);
  const isSame =
    body?.length === seen.payload_bytes &&
    toJson(found.properties) === toJson(seen.properties) &&
    bytesOf(seen).every((byte, at) => byte === body[at]);
  if (!isSame) throw new Error(t("The message is no longer in that place. Refresh the list."));
  return body;
}

/**
 * Reads a page once, so that a message does not vanish while it is being looked at. Only an empty
 * list follows the live count. `seen` is when it was read, and how many there were in all.
 */
function useSnapshot({ holder, source, list, counter }, offset) {
  const [readings, setReadings] = useState(0);
  const once = { every: 0, again: `${readings} ${offset}` };
  const query = { offset, count: PAGE_SIZE, truncate: SHOWN_BYTES, typed: true };
  const answer = useApi(`${source}/${list}`, query, once);
  const counted = useApi(source, { columns: counter }, once).data;
  const { data, error } = answer;
  const seen = useMemo(() => {
    const last = offset + (data?.length ?? 0);
    const total = data?.length < PAGE_SIZE ? last : Math.max((counted ?? holder)[counter], last);
    return { at: Date.now(), total, holder };
  }, [data, error, counted]);
  // Only a count that arrived after the list was read can show that the list is out of date.
  const hasChanged = !answer.isStale && holder !== seen.holder && holder[counter] !== seen.total;
  const isEmpty = data ? !data.length : Boolean(error);
  useEffect(() => {
    if (hasChanged && isEmpty) setReadings(readings + 1);
  }, [hasChanged, isEmpty]);
  return { answer, seen, isOutdated: hasChanged && Boolean(data?.length) };
}

/** `holder` is the queue or exchange at `source`, whose field `counter` counts those in `list`. */
function MessageList(props) {
  const { holder, source, list, counter, note, empty, actionsFor, actionOf } = props;
  const total = holder[counter];
  const state = list === "delayed" ? "delayed" : holder.name === "leveret.parked" ? "parked" : "ready";
  const depthMax = state === "ready" ? 10 ** 14 : SORTED_MAX;
  const offset = Math.min(Math.max(parseInt(useRoute().query.offset) || 0, 0), depthMax - PAGE_SIZE);
  const { vhost, name } = holder;
  const search = href(["find"], { vhost, queue: source.startsWith("queues/") && name, state });
  const actionOn = (message) =>
    html`<${MessageActions} ...${{ vhost, source, name, message, state }}>${actionOf?.(message)}<//>`;
  function turn(step) {
    if (step > 0 && offset + PAGE_SIZE >= depthMax) go(search);
    else setQuery({ offset: Math.max(offset + step * PAGE_SIZE, 0) || "" });
  }
  const { answer, seen, isOutdated } = useSnapshot(props, offset);
  const isBeyondTheEnd = offset > 0 && answer.data?.length === 0 && !answer.isStale;
  useEffect(() => {
    if (isBeyondTheEnd) setQuery({ offset: "" });
  }, [isBeyondTheEnd]);
  function content(messages) {
    if (!messages.length) return empty;
    const last = offset + messages.length;
    return html`
      <div aria-busy=${answer.isStale}>
        ${messages.map(
          (message, index) => html`
          <${Message} key=${toJson([offset + index, message])} vhost=${holder.vhost} message=${message}
            position=${offset + index + 1} startsOpen=${index === 0} action=${actionOn(message)}
            fetchWhole=${() => wholeBody(`${source}/${list}`, { offset: offset + index }, message)} />`,
        )}
      </div>
      <${Pager} first=${offset + 1} last=${last} total=${seen.total}
        hasNext=${messages.length === PAGE_SIZE && last < total} onTurn=${turn} />`;
  }
  return html`
    <${Card} isFlush>
      <h2 class="unseen">${t("Messages")}</h2>
      <div class="toolbar">
        <p>${note} ${answer.data && t("Read at {time}.", { time: clock(seen.at) })}</p>
        ${
          total > PAGE_SIZE &&
          html`<${LazyInput} class="narrow" type="number" min="1" max=${total} value=${offset ? offset + 1 : ""}
            aria-label=${t("Go to position")} placeholder=${t("Go to position")}
            onSettle=${(position) => setQuery({ offset: position > 1 ? position - 1 : "" })} />`
        }
        ${total > 0 && html`<${Button} icon="search" onClick=${() => go(search)}>${t("Find here")}<//>`}
        ${answer.data?.length > 0 && actionsFor?.(seen.total)}
        <${Button} icon="refresh" onClick=${() => revision.set(revision.value + 1)}>${t("Refresh")}<//>
      </div>
      ${
        isOutdated &&
        html`<${Notice} tone="warning">
          ${t("This list is out of date: there {then|was|were} {then} when it was read, and there {now|is|are} {now} now.", { then: seen.total, now: total })}<//>`
      }
      <${Loaded} answer=${answer}>${content}<//>
    <//>`;
}

export function ReadyMessages({ queue, source, maySendBack }) {
  const empty = html`<${Empty} icon="queues" title=${t("No message is ready")}>
    ${t("Messages that are with a consumer, or not yet due, are not shown here.")}<//>`;
  return html`<${MessageList} holder=${queue} source=${source} list="messages"
    counter="messages_ready" empty=${empty}
    note=${t("In the order of delivery. Looking does not consume, requeue or reorder anything.")}
    actionsFor=${(total) => maySendBack && html`<${SendBack} queue=${queue} again=${total} />`} />`;
}

export function DelayedMessages({ holder, source }) {
  function cancelButton({ properties: { message_id: id } }) {
    if (!id) return null;
    const cancel = () => openDialog(CancelDelayed, { source, id });
    return html`<${Button} tone="danger small" onClick=${cancel}>${t("Cancel delivery")}<//>`;
  }
  const empty = html`<${Empty} icon="delayed" title=${t("No message is waiting")}>
    ${t("Messages appear here while they wait for a delay or a retry.")}<//>`;
  return html`<${MessageList} holder=${holder} source=${source} list="delayed"
    counter="messages_delayed" empty=${empty} actionOf=${cancelButton}
    note=${t("In the order in which they are due.")} />`;
}
