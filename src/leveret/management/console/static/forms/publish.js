// Publishing one message, to an exchange or straight to a queue.
import { change, exchangePath } from "../lib/api.js";
import { exchangeLabel } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { MESSAGE_HEADERS, MESSAGE_PROPERTIES } from "../lib/known-arguments.js";
import { html } from "../lib/ui.js";
import { Dialog } from "../parts/dialog.js";
import { CheckField, TextField, useForm } from "../parts/fields.js";
import { TableEditor, toTable } from "../parts/table-editor.js";

export function Publish({ vhost, exchange = "", queue }) {
  const [form, field] = useForm({
    key: queue ?? "",
    body: "",
    isBase64: false,
    persistent: true,
    headers: [],
    properties: [],
  });
  async function publish() {
    const headers = form.headers.length ? toTable(form.headers) : undefined;
    const { routed } = await change("POST", `${exchangePath({ vhost, name: exchange })}/publish`, {
      routing_key: form.key,
      payload: form.body,
      payload_encoding: form.isBase64 ? "base64" : "string",
      properties: { delivery_mode: form.persistent ? 2 : 1, headers, ...toTable(form.properties) },
    });
    if (!routed) throw new Error(t("No queue is bound for this message, so it went nowhere."));
    return t("The message was published.");
  }
  return html`
    <${Dialog} title=${t("Publish to “{name}”", { name: queue ?? exchangeLabel(exchange) })}
      verb=${t("Publish message")} onSubmit=${publish}>
      ${queue === undefined && html`<${TextField} label=${t("Routing key")} ...${field("key")} />`}
      <${TextField} tag="textarea" rows="6" label=${t("Body")} ...${field("body")} />
      <${CheckField} label=${t("The body is in Base64")} ...${field("isBase64")} />
      <${CheckField} label=${t("Persistent")} ...${field("persistent")}
        help=${t("In a durable queue, the message outlives a restart.")} />
      <${TableEditor} label=${t("Headers")} addLabel=${t("Add a header")}
        known=${MESSAGE_HEADERS} ...${field("headers")} />
      <${TableEditor} label=${t("Properties")} addLabel=${t("Add a property")}
        known=${MESSAGE_PROPERTIES} ...${field("properties")} />
    <//>`;
}
