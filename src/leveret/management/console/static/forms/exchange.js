// Declaring and deleting an exchange.
import { change, exchangePath, path, requireNew } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { EXCHANGE_TYPES, exchangeArguments, findArgument } from "../lib/known-arguments.js";
import { useApi } from "../lib/polling.js";
import { go, href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Loaded } from "../parts/basics.js";
import { Dialog, Loss } from "../parts/dialog.js";
import { CheckField, SelectField, TextField, useForm, VhostField } from "../parts/fields.js";
import { newRow, TableEditor, toTable } from "../parts/table-editor.js";

export function NewExchange({ vhost }) {
  const [form, field] = useForm({
    vhost,
    name: "",
    type: "direct",
    durable: true,
    autoDelete: false,
    internal: false,
    rows: [],
  });
  const types = useApi("overview", { columns: "exchange_types" }, { every: 0 }).data
    ?.exchange_types;
  const about =
    EXCHANGE_TYPES.get(form.type) ?? types?.find((e) => e.name === form.type).description;
  function chooseType(type) {
    const known = exchangeArguments(type);
    const kept = form.rows.filter((row) => !row.about || findArgument(known, row.name));
    const needed = type === "x-delayed-message" ? [newRow("x-delayed-type", known)] : [];
    field("type").onChange(type);
    field("rows").onChange([...kept, ...needed]);
  }
  async function declare() {
    const { type, durable, internal } = form;
    const table = toTable(form.rows);
    await requireNew(path`exchanges/${form.vhost}`, form.name);
    await change("PUT", exchangePath(form), {
      type,
      durable,
      internal,
      auto_delete: form.autoDelete,
      arguments: table,
    });
    go(href(["exchanges", form.vhost, form.name]));
    return t("The exchange “{name}” was created.", form);
  }
  return html`
    <${Dialog} title=${t("New exchange")} verb=${t("Create exchange")} onSubmit=${declare}>
      <div class="beside">
        <${TextField} required label=${t("Name")} ...${field("name")} />
        <${VhostField} ...${field("vhost")} />
      </div>
      <${SelectField} label=${t("Type")} help=${about} value=${form.type} onChange=${chooseType}
        options=${types?.map((each) => each.name) ?? [form.type]} />
      <${CheckField} label=${t("Durable")} help=${t("The exchange outlives a restart.")} ...${field("durable")} />
      <${CheckField} label=${t("Auto-delete")} ...${field("autoDelete")}
        help=${t("The exchange is deleted when the last binding from it goes.")} />
      <${CheckField} label=${t("Internal")} ...${field("internal")}
        help=${t("Only other exchanges can send to it, not clients.")} />
      <${TableEditor} label=${t("Arguments")} addLabel=${t("Add an argument")}
        known=${exchangeArguments(form.type)} ...${field("rows")} />
    <//>`;
}

export function DeleteExchange({ exchange }) {
  const source = exchangePath(exchange);
  const bindings = useApi(`${source}/bindings/source`, { page: 1, page_size: 1 });
  const now = useApi(source).data;
  async function remove() {
    await change("DELETE", source);
    go(href(["exchanges"], { vhost: exchange.vhost }));
    return t("The exchange “{name}” was deleted.", exchange);
  }
  return html`
    <${Dialog} isDangerous title=${t("Delete the exchange “{name}”?", exchange)} verb=${t("Delete exchange")}
      isReady=${Boolean(bindings.data && now)} onSubmit=${remove}>
      ${now && html`<${Loss} count=${now.messages_delayed} />`}
      <${Loaded} answer=${bindings}>${({ total_count: count }) => html`
        <p>${t("{count} {count|binding|bindings} from it will go too, and publishing to it will fail. Messages that are already in queues stay.", { count })}</p>`}
      <//>
    <//>`;
}
