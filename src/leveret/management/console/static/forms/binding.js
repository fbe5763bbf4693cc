// Binding and unbinding.
import { change, path } from "../lib/api.js";
import { useDraft } from "../lib/form.js";
import { t } from "../lib/i18n.js";
import { BINDING_ARGUMENTS } from "../lib/known-arguments.js";
import { useApi } from "../lib/polling.js";
import { html } from "../lib/ui.js";
import { Facts } from "../parts/basics.js";
import { Dialog, openDialog } from "../parts/dialog.js";
import { NameField, SelectField, TextField, useSettled, VhostField } from "../parts/fields.js";
import { Removal } from "../parts/impact.js";
import { TableEditor, toTable } from "../parts/table-editor.js";
import { code, Pairs } from "../parts/values.js";

export const KINDS = [
  ["queue", t("Queue")],
  ["exchange", t("Exchange")],
];
const KEY_HELP = new Map([
  ["direct", t("A message matches if its routing key is exactly this.")],
  ["topic", t("Words with dots between them: * stands for one word, and # for any number.")],
  ["fanout", t("A fanout exchange ignores the key.")],
  ["headers", t("A headers exchange ignores the key. Add the headers to match as arguments.")],
  ["x-consistent-hash", t("A whole number: this destination's share of the messages.")],
  ["x-modulus-hash", t("The key is ignored. Each binding gets one share of the messages.")],
  ["x-local-random", t("The key must be empty.")],
]);

const bindingPath = ({ vhost, source, destination_type: kind, destination }) =>
  path`bindings/${vhost}/e/${source}/${kind[0]}/${destination}`;

export function NewBinding({ vhost, source = "", destination = "" }) {
  const [form, field, draft] = useDraft(["binding", vhost, source, destination], {
    vhost,
    source,
    destination,
    destination_type: "queue",
    routing_key: "",
    arguments: [],
  });
  const exchanges = form.vhost && path`exchanges/${form.vhost}`;
  const query = { search: useSettled(form.source), columns: "name,type,arguments", page: 1 };
  const similar = useApi(query.search && exchanges, query, { every: 0 }).data?.items;
  const from = similar?.find((each) => each.name === form.source);
  const keyHelp = KEY_HELP.get(from?.arguments["x-delayed-type"] ?? from?.type);
  async function bind() {
    await change("POST", bindingPath(form), {
      routing_key: form.routing_key,
      arguments: toTable(form, "arguments"),
    });
    return t("“{destination}” was bound to “{source}”.", form);
  }
  return html`
    <${Dialog} title=${t("New binding")} verb=${t("Bind")} draft=${draft} onSubmit=${bind}>
      <div class="beside">
        <${NameField} required source=${exchanges} kind="exchange" label=${t("From the exchange")} ...${field("source")} />
        <${VhostField} right="write" ...${field("vhost")} />
      </div>
      <div class="beside">
        <${NameField} required kind=${form.destination_type} label=${t("Destination")} ...${field("destination")}
          source=${form.vhost && path`${form.destination_type}s/${form.vhost}`} />
        <${SelectField} label=${t("Kind")} options=${KINDS} ...${field("destination_type")} />
      </div>
      <${TextField} label=${t("Binding key")} ...${field("routing_key")}
        help=${keyHelp ?? t("What it means depends on the type of the exchange.")} />
      <${TableEditor} label=${t("Arguments")} addLabel=${t("Add an argument")}
        known=${BINDING_ARGUMENTS} ...${field("arguments")} />
    <//>`;
}

function Unbind({ binding }) {
  const hasArguments = Object.keys(binding.arguments).length > 0;
  return html`
    <${Removal} isQuiet target=${bindingPath(binding) + path`/${binding.properties_key}`} own="bindings"
      title=${t("Remove this binding?")} verb=${t("Unbind")} done=${t("The binding was removed.")}>
      <p class="name">${t("“{source}” will no longer route to “{destination}” by this binding. Messages that are already in queues stay.", binding)}</p>
      <${Facts} facts=${[
        [t("Binding key"), code(binding.routing_key)],
        [t("Arguments"), hasArguments && html`<${Pairs} table=${binding.arguments} />`],
      ]} />
    <//>`;
}

export const unbind = (binding) => openDialog(Unbind, { binding });
