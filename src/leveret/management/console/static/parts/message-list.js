// Pages through ready or delayed messages. Looking takes none, and changes none.
import { change, get, revision } from "../lib/api.js";
import { bytesOf } from "../lib/bytes.js";
import { t } from "../lib/i18n.js";
import { toJson } from "../lib/json.js";
import { useApi } from "../lib/polling.js";
import { setQuery, useRoute } from "../lib/router.js";
import { html, useEffect } from "../lib/ui.js";
import { Button, Card, Empty, Loaded } from "./basics.js";
import { askFirst } from "./dialog.js";
import { Pager } from "./list.js";
import { deathsOf, Message } from "./message.js";

const PAGE_SIZE = 20;
const DEPTH_MAX = 10_000; // As far as the API looks.
const SHOWN_BYTES = 64 << 10;
const DOWNLOAD_BYTES_MAX = 32 << 20;

async function wholeBody(source, offset, seen) {
  if (seen.payload_bytes > DOWNLOAD_BYTES_MAX) {
    throw new Error(t("A body over 32 MiB can only be consumed, not downloaded."));
  }
  const query = { offset, count: 1, truncate: DOWNLOAD_BYTES_MAX, encoding: "base64" };
  const [found] = await get(source, query);
  const body = found && bytesOf(found);
  const isSame =
    body?.length === seen.payload_bytes &&
    toJson(found.properties) === toJson(seen.properties) &&
    bytesOf(seen).every((byte, at) => byte === body[at]);
  if (!isSame) throw new Error(t("The message is no longer in that place. Refresh the list."));
  return body;
}

function MessageList({ vhost, source, total, note, empty, actionsFor, actionOf }) {
  const offset = Math.min(
    Math.max(parseInt(useRoute().query.offset) || 0, 0),
    DEPTH_MAX - PAGE_SIZE,
  );
  // It is read once, so that a message does not vanish while it is being looked at.
  const answer = useApi(source, { offset, count: PAGE_SIZE, truncate: SHOWN_BYTES }, { every: 0 });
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
          <${Message} key=${toJson([offset + index, message])} vhost=${vhost} message=${message}
            position=${offset + index + 1} startsOpen=${index === 0} action=${actionOf?.(message)}
            fetchWhole=${() => wholeBody(source, offset + index, message)} />`,
        )}
      </div>
      <${Pager} first=${offset + 1} last=${last} total=${Math.max(total, last)}
        hasNext=${messages.length === PAGE_SIZE && last < Math.min(total, DEPTH_MAX)}
        onTurn=${(step) => setQuery({ offset: Math.max(offset + step * PAGE_SIZE, 0) || "" })} />`;
  }
  return html`
    <${Card} isFlush>
      <h2 class="unseen">${t("Messages")}</h2>
      <div class="toolbar">
        <p>${note}</p>
        ${actionsFor?.(answer.data ?? [])}
        <${Button} icon="refresh" onClick=${() => revision.set(revision.value + 1)}>${t("Refresh")}<//>
      </div>
      <${Loaded} answer=${answer}>${content}<//>
    <//>`;
}

export function ReadyMessages({ queue, source, sendBack }) {
  const empty = html`<${Empty} icon="queues" title=${t("No message is ready")}>
    ${t("Messages that are with a consumer, or not yet due, are not shown here.")}<//>`;
  return html`<${MessageList} vhost=${queue.vhost} source="${source}/messages" empty=${empty}
    total=${queue.messages_ready}
    note=${t("In the order of delivery. Looking does not consume, requeue or reorder anything.")}
    actionsFor=${(messages) => messages.some((each) => deathsOf(each).length) && sendBack} />`;
}

export function DelayedMessages({ holder, source }) {
  function cancelButton({ properties: { message_id: id } }) {
    if (!id) return html`<small>${t("Only a message with a message_id can be cancelled.")}</small>`;
    const cancel = () =>
      askFirst({
        title: t("Cancel the delayed message “{id}”?", { id }),
        text: t("Every waiting message with this ID is discarded, and will never be delivered."),
        verb: t("Discard message"),
        async onSubmit() {
          await change("DELETE", `${source}/delayed/${encodeURIComponent(id)}`);
          return t("The message was cancelled.");
        },
      });
    return html`<${Button} tone="danger small" onClick=${cancel}>${t("Cancel delivery")}<//>`;
  }
  const empty = html`<${Empty} icon="delayed" title=${t("No message is waiting")}>
    ${t("Messages appear here while they wait for a delay or a retry.")}<//>`;
  return html`<${MessageList} vhost=${holder.vhost} source="${source}/delayed" empty=${empty}
    total=${holder.messages_delayed} actionOf=${cancelButton}
    note=${t("In the order in which they are due.")} />`;
}
