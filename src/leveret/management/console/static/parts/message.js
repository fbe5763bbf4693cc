// One message: a line in a list, which opens to its body, its properties and its history.
import { bytesOf, hexDump, saveFile, toHex } from "../lib/bytes.js";
import { bytes, moment, roughDuration } from "../lib/format.js";
import { t, visible } from "../lib/i18n.js";
import { isJson, prettyTokens } from "../lib/json.js";
import { html, useMemo, useState } from "../lib/ui.js";
import { Badge, Badges, Button, Choices, Facts } from "./basics.js";
import { Icon } from "./icon.js";
import { exchangeLink, queueLink } from "./links.js";
import { announce } from "./toast.js";
import { TypedValue, untyped } from "./typed-value.js";
import { code, valueText } from "./values.js";

const CONTROL_CHARACTERS = /[\0-\x08\x0e-\x1a\x1c-\x1f]/;
const HISTORY_HEADERS = /^x-(death$|(first|last)-death-|parked-)/;
const DEATHS = new Map([
  ["rejected", t("Rejected")],
  ["expired", t("Expired")],
  ["maxlen", t("Pushed out by a length limit")],
  ["delivery_limit", t("Past its delivery limit")],
]);
const PARKINGS = new Map([
  ["exchange_missing", t("The dead-letter exchange does not exist.")],
  ["no_route", t("No binding matched it.")],
  ["target_full", t("Every queue that it was routed to was full.")],
  ["target_down", t("Its queue was deleted while the queue that it was routed to was down.")],
  ["cycle", t("It would have returned to a queue that it died in.")],
  ["delivery_limit", t("Its queue has no dead-letter exchange.")],
]);

/** How a message has left a queue that keeps a history. */
export const OUTCOMES = [
  ["acked", t("Acknowledged")],
  ["rejected", t("Rejected")],
  ["expired", t("Expired")],
  ["dropped", t("Dropped")],
  ["purged", t("Purged")],
  ["moved", t("Moved")],
];

/** What a search says of a message: where it is, or how it has left its queue. */
export const STATES = new Map([
  ["ready", t("Ready")],
  ["unacked", t("Unacknowledged")],
  ["delayed", t("Delayed")],
  ["parked", t("Parked")],
  ["unroutable", t("Matched no binding")],
  ...OUTCOMES,
]);
const STATE_TONES = { ready: "good", unacked: "info", parked: "warning", unroutable: "warning" };

const consumerFact = (who) =>
  who &&
  html`${who.consumer_tag ? code(who.consumer_tag) : "get"} · ${visible(who.user ?? "")}
    <small class="name">${visible(who.connection ?? "")}</small>`;

const isText = (message) =>
  message.payload_encoding === "string" && !CONTROL_CHARACTERS.test(message.payload);

/** The newest first. A client can write this header too, so it may hold anything. */
function deathsOf(message) {
  const deaths = message.properties.headers?.["x-death"];
  return Array.isArray(deaths) ? deaths.filter((death) => typeof death?.queue === "string") : [];
}

const reasonOf = (death) => DEATHS.get(death.reason) ?? valueText(death.reason);

function History({ vhost, message }) {
  const { "x-parked-reason": reason, "x-parked-at": parkedAt } = message.properties.headers;
  const when = (time, toMs) =>
    typeof time === "number" && html`<time>${moment(time * toMs)}</time>`;
  return html`
    <h3>${t("History")}</h3>
    <ol class="history">
      ${
        reason !== undefined &&
        html`
        <li>
          <b>${t("Parked")}</b> ${when(parkedAt, 0.001)}
          <small>${PARKINGS.get(reason) ?? valueText(reason)}</small>
        </li>`
      }
      ${deathsOf(message).map(
        (death) => html`
        <li>
          <b>${reasonOf(death)}</b>${death.count > 1 && ` × ${valueText(death.count)}`}${" "}
          ${when(death.time, 1000)}
          <small>
            ${typeof death.exchange === "string" && html`${exchangeLink(vhost, death.exchange)} → `}
            ${queueLink(vhost, death.queue)}
            ${[death["routing-keys"] ?? []].flat().map((key) => html` · ${code(typeof key === "string" ? key : valueText(key))}`)}
          </small>
        </li>`,
      )}
    </ol>`;
}

function Body({ message, fetchWhole }) {
  const content = useMemo(() => bytesOf(message), [message.payload]);
  const isCut = content.length < message.payload_bytes;
  const forms = [
    isText(message) && !isCut && isJson(message.payload) && ["json", "JSON"],
    message.payload_encoding === "string" && ["text", t("Text")],
    ["hex", t("Hex")],
  ].filter(Boolean);
  const [form, setForm] = useState(isText(message) ? forms[0][0] : "hex");
  const shown = useMemo(() => {
    if (form !== "json") return form === "hex" ? hexDump(content) : message.payload;
    return prettyTokens(message.payload).map(([text, kind]) =>
      kind ? html`<span class=${kind}>${text}</span>` : text,
    );
  }, [form, content]);
  async function download() {
    try {
      saveFile("message.bin", isCut ? await fetchWhole() : content);
    } catch (error) {
      announce(error.message, "error");
    }
  }
  if (message.state === "unroutable") {
    return html`<p class="faint">${t("It matched no binding. Only its address and its IDs were kept.")}</p>`;
  }
  if (!message.payload_bytes) return html`<p class="faint">${t("The body is empty.")}</p>`;
  return html`
    <div class="actions">
      <${Choices} label=${t("Show as")} value=${form} options=${forms} onChange=${setForm} />
      <${Button} tone="quiet small" onClick=${download}>${t("Download")}<//>
    </div>
    <pre class="payload ${form}" tabindex="0">${shown}</pre>
    ${
      isCut &&
      html`<small>${t("The first {shown} of {size} are shown.", {
        shown: bytes(content.length),
        size: bytes(message.payload_bytes),
      })}</small>`
    }`;
}

const typedFact = ([name, typed]) => [
  code(name),
  html`<${TypedValue} name=${name} typed=${typed} />`,
];

// A property has one type, which is worth telling only if the value is no plain text or number.
const propertyFact = ([name, typed]) =>
  ["string", "integer"].includes(typed.type)
    ? [code(name), code(typed.value)]
    : typedFact([name, typed]);

function Particulars({ vhost, message }) {
  const { headers: plain = {}, ...rest } = message.properties;
  const headers = message.typed_headers ?? untyped(plain);
  const properties = message.typed_properties ?? untyped(rest);
  const hasHistory = deathsOf(message).length > 0 || "x-parked-reason" in headers;
  const own = Object.entries(headers).filter(
    ([name]) => !hasHistory || !HISTORY_HEADERS.test(name),
  );
  return html`
    <${Facts} facts=${[
      [t("Queue"), message.queue && queueLink(vhost, message.queue)],
      [t("Arrived"), message.arrived_at && moment(message.arrived_at)],
      [t("Left"), message.left_at && moment(message.left_at)],
      [t("Held by"), consumerFact(message.holder)],
      [t("Consumer"), consumerFact(message.consumer)],
      [t("Exchange"), exchangeLink(vhost, message.exchange)],
      [t("Routing key"), code(message.routing_key)],
      [t("Due"), message.due_at > 0 && moment(message.due_at)],
      [t("Expires"), message.expires_at > 0 && moment(message.expires_at)],
      [t("Deliveries"), message.delivery_count || ""],
      ...Object.entries(properties).map(propertyFact),
    ]} />
    ${own.length > 0 && html`<h3>${t("Headers")}</h3><${Facts} facts=${own.map(typedFact)} />`}
    ${hasHistory && html`<${History} vhost=${vhost} message=${message} />`}`;
}

export function Message({ vhost, message, position, startsOpen, action, fetchWhole }) {
  const [isOpen, setOpen] = useState(startsOpen);
  const [death] = deathsOf(message);
  const start = { ...message, payload: message.payload.slice(0, 160) };
  const wait = message.due_at && roughDuration(message.due_at - Date.now());
  return html`
    <details class="message" open=${isOpen} onToggle=${(event) => setOpen(event.target.open)}>
      <summary>
        <${Icon} name="next" />
        <span class="position">${position}</span>
        <code class="key">${visible(message.queue ?? message.held_by ?? message.routing_key)}</code>
        <code class="preview">${isText(message) ? start.payload : toHex(bytesOf(start))}</code>
        <${Badges}>
          ${message.state && html`<${Badge} tone=${STATE_TONES[message.state]}>${STATES.get(message.state)}<//>`}
          ${Boolean(wait) && html`<${Badge} tone="info">${t("Due in {wait}", { wait })}<//>`}
          ${death && html`<${Badge} tone="warning">${reasonOf(death)}<//>`}
          ${message.redelivered && html`<${Badge}>${t("Redelivered")}<//>`}
        <//>
        <span class="size">${bytes(message.payload_bytes)}</span>
      </summary>
      ${
        isOpen &&
        html`
        <div class="opened">
          <div><${Body} message=${message} fetchWhole=${fetchWhole} /></div>
          <div><${Particulars} vhost=${vhost} message=${message} />${action}</div>
        </div>`
      }
    </details>`;
}
