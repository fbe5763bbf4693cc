// Publishing one message, to an exchange or straight to a queue.
import { change, exchangePath, path } from "../lib/api.js";
import { useDraft } from "../lib/form.js";
import { exchangeLabel } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { MESSAGE_PROPERTIES, messageHeaders } from "../lib/known-arguments.js";
import { fieldError } from "../lib/refusals.js";
import { useNamed } from "../lib/stored.js";
import { html } from "../lib/ui.js";
import { Dialog } from "../parts/dialog.js";
import { CheckField, TextField } from "../parts/fields.js";
import { TableEditor, toTable } from "../parts/table-editor.js";

const HEADERS = "properties.headers";
const NAMES_MAX = 3;

const OUTCOMES = {
  queued: (values) => t("It is ready in {queues}.", values),
  delayed: (values) => t("It waits in {queues} until it is due.", values),
  duplicate: (values) => t("It is a duplicate, and was discarded by {queues}.", values),
  dropped: (values) =>
    t("It was dropped at once by {queues}, for a TTL or a length limit.", values),
  unknown: (values) =>
    t("It is not known whether it was kept by {queues}, or was a duplicate.", values),
};

const displacement = ({ name, pushed_out: count }) =>
  count === null
    ? t("If “{name}” was full, it has dropped or dead-lettered its oldest messages.", { name })
    : t("“{name}” was full, and dropped or dead-lettered {count} older {count|message|messages}.", {
        name,
        count,
      });

const naming = (queues) =>
  queues.length > NAMES_MAX
    ? t("{count} {count|queue|queues}", { count: queues.length })
    : queues.map((queue) => t("“{name}”", queue)).join(", ");

/** Says what became of a published message, or throws if no queue can have kept it. */
function report({ routed, held, queues }) {
  if (!routed) throw new Error(t("No queue is bound for this message, so it went nowhere."));
  const groups = Object.entries(Object.groupBy(queues, ({ outcome }) => outcome));
  const sentences = groups.map(([outcome, some]) => OUTCOMES[outcome]({ queues: naming(some) }));
  if (held) sentences.push(t("An exchange holds it until it is due."));
  const displaced = queues.filter((queue) => queue.pushed_out || queue.pushed_out === null);
  sentences.push(...displaced.slice(0, NAMES_MAX).map(displacement));
  const isKept = ({ outcome }) => outcome === "queued" || outcome === "delayed";
  if (held || !queues.length || queues.some(isKept)) {
    const text = [t("The message was published."), ...sentences].join(" ");
    return [text, queues.every(isKept) && !displaced.length ? "good" : "warning"];
  }
  if (queues.some(({ outcome }) => outcome === "unknown")) return [sentences.join(" "), "warning"];
  throw new Error(sentences.join(" "));
}

export function Publish({ vhost, exchange = "", queue }) {
  const target = exchangePath({ vhost, name: exchange });
  const [form, field, draft] = useDraft(["publish", target, queue], {
    routing_key: queue ?? "",
    payload: "",
    isBase64: false,
    persistent: true,
    [HEADERS]: [],
    properties: [],
  });
  const delays =
    useNamed(path`exchanges/${vhost}`, exchange, "name,type")?.type === "x-delayed-message";
  async function publish() {
    const headers = form[HEADERS].length ? toTable(form, HEADERS) : undefined;
    if (!exchange && headers?.["x-delay"] !== undefined) {
      throw fieldError(
        `${HEADERS}.x-delay`,
        t("Only a delayed exchange reads x-delay. Use x-deliver-after here."),
      );
    }
    const body = {
      routing_key: form.routing_key,
      payload: form.payload,
      payload_encoding: form.isBase64 ? "base64" : "string",
      properties: {
        delivery_mode: form.persistent ? 2 : 1,
        headers,
        ...toTable(form, "properties"),
      },
    };
    return report(await change("POST", `${target}/publish`, body, { query: { report: true } }));
  }
  return html`
    <${Dialog} title=${t("Publish to “{name}”", { name: queue ?? exchangeLabel(exchange) })}
      verb=${t("Publish message")} draft=${draft} onSubmit=${publish}>
      ${queue === undefined && html`<${TextField} label=${t("Routing key")} ...${field("routing_key")} />`}
      <${TextField} tag="textarea" rows="6" label=${t("Body")} ...${field("payload")} />
      <${CheckField} label=${t("The body is in Base64")} ...${field("isBase64")} />
      <${CheckField} label=${t("Persistent")} ...${field("persistent")}
        help=${t("In a durable queue, the message outlives a restart.")} />
      <${TableEditor} label=${t("Headers")} addLabel=${t("Add a header")}
        known=${messageHeaders(delays)} ...${field(HEADERS)} />
      <${TableEditor} label=${t("Properties")} addLabel=${t("Add a property")}
        known=${MESSAGE_PROPERTIES} ...${field("properties")} />
    <//>`;
}
