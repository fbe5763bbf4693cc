// Declaring and deleting an exchange.
import { exchangePath } from "../lib/api.js";
import { useDraft } from "../lib/form.js";
import { t } from "../lib/i18n.js";
import { EXCHANGE_TYPES, exchangeArguments, findArgument } from "../lib/known-arguments.js";
import { useApi } from "../lib/polling.js";
import { go, href } from "../lib/router.js";
import { create } from "../lib/stored.js";
import { html } from "../lib/ui.js";
import { Dialog } from "../parts/dialog.js";
import { CheckField, NameField, SelectField, VhostField } from "../parts/fields.js";
import { Removal } from "../parts/impact.js";
import { newRow, TableEditor, toTable } from "../parts/table-editor.js";

export function NewExchange({ vhost }) {
  const [form, field, draft] = useDraft(["exchange", vhost], {
    vhost,
    name: "",
    type: "direct",
    durable: true,
    autoDelete: false,
    internal: false,
    arguments: [],
  });
  const types = useApi("overview", { columns: "exchange_types" }, { every: 0 }).data
    ?.exchange_types;
  const about =
    EXCHANGE_TYPES.get(form.type) ?? types?.find((e) => e.name === form.type).description;
  function chooseType(type) {
    const known = exchangeArguments(type);
    const kept = form.arguments.filter((row) => !row.about || findArgument(known, row.name));
    const needed = type === "x-delayed-message" ? [newRow("x-delayed-type", known)] : [];
    field("type").onChange(type);
    field("arguments").onChange([...kept, ...needed]);
  }
  async function declare() {
    const { type, durable, internal } = form;
    const table = toTable(form, "arguments");
    await create(exchangePath(form), form.name, {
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
    <${Dialog} title=${t("New exchange")} verb=${t("Create exchange")} draft=${draft} onSubmit=${declare}>
      <div class="beside">
        <${NameField} required label=${t("Name")} ...${field("name")} />
        <${VhostField} right="configure" ...${field("vhost")} />
      </div>
      <${SelectField} label=${t("Type")} help=${about} ...${field("type")} onChange=${chooseType}
        options=${types?.map((each) => each.name) ?? [form.type]} />
      <${CheckField} label=${t("Durable")} help=${t("The exchange outlives a restart.")} ...${field("durable")} />
      <${CheckField} label=${t("Auto-delete")} ...${field("autoDelete")}
        help=${t("The exchange is deleted when the last binding from it goes.")} />
      <${CheckField} label=${t("Internal")} ...${field("internal")}
        help=${t("Only other exchanges can send to it, not clients.")} />
      <${TableEditor} label=${t("Arguments")} addLabel=${t("Add an argument")}
        known=${exchangeArguments(form.type)} ...${field("arguments")} />
    <//>`;
}

export const DeleteExchange = ({ exchange }) => html`
  <${Removal} target=${exchangePath(exchange)} own="exchanges" verb=${t("Delete exchange")}
    title=${t("Delete the exchange “{name}”?", exchange)} done=${t("The exchange “{name}” was deleted.", exchange)}
    leadsTo=${href(["exchanges"], { vhost: exchange.vhost })}>
    <p>${t("Publishing to it will fail. Messages that are already in queues stay.")}</p>
  <//>`;
