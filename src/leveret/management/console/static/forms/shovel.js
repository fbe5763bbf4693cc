// Creating and deleting a shovel.
import { change, path, requireNew } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { html } from "../lib/ui.js";
import { askFirst, Dialog } from "../parts/dialog.js";
import { CheckField, SelectField, TextField, useForm, VhostField } from "../parts/fields.js";
import { KINDS } from "./binding.js";

const shovelPath = ({ vhost, name }) => path`parameters/shovel/${vhost}/${name}`;

/** The parameter's keys for one end. `side` is "src" or "dest". */
function keysOf(side, { uri, kind, name, key }, vhost) {
  return {
    [`${side}-uri`]: uri || path`amqp:///${vhost}`,
    [`${side}-${kind}`]: name,
    ...(kind === "exchange" && (key || side === "src") && { [`${side}-exchange-key`]: key }),
  };
}

function End({ title, keyLabel, keyHelp, value, onChange }) {
  const field = (name) => ({
    value: value[name],
    onChange: (text) => onChange({ ...value, [name]: text }),
  });
  return html`
    <fieldset>
      <legend>${title}</legend>
      <${TextField} label="URI" placeholder="amqp://user:password@host/vhost" ...${field("uri")}
        help=${t("Leave it empty for this virtual host of this broker.")} />
      <div class="beside">
        <${TextField} required label=${value.kind === "queue" ? t("Queue") : t("Exchange")} ...${field("name")} />
        <${SelectField} label=${t("Kind")} options=${KINDS} ...${field("kind")} />
      </div>
      ${value.kind === "exchange" && html`<${TextField} label=${keyLabel} help=${keyHelp} ...${field("key")} />`}
    </fieldset>`;
}

export function NewShovel({ vhost }) {
  const end = { uri: "", kind: "queue", name: "", key: "" };
  const [form, field] = useForm({ vhost, name: "", from: end, to: end, endsWhenDone: false });
  async function create() {
    await requireNew(path`parameters/shovel/${form.vhost}`, form.name);
    const value = {
      ...keysOf("src", form.from, form.vhost),
      ...keysOf("dest", form.to, form.vhost),
      "src-delete-after": form.endsWhenDone ? "queue-length" : "never",
    };
    await change("PUT", shovelPath(form), { value });
    return t("The shovel “{name}” was created.", form);
  }
  return html`
    <${Dialog} title=${t("New shovel")} verb=${t("Create shovel")} onSubmit=${create}>
      <div class="beside">
        <${TextField} required label=${t("Name")} ...${field("name")} />
        <${VhostField} ...${field("vhost")} />
      </div>
      <${End} title=${t("Source")} keyLabel=${t("Binding key")} ...${field("from")}
        keyHelp=${t("The shovel binds a queue of its own with this key.")} />
      <${End} title=${t("Destination")} keyLabel=${t("Routing key")} ...${field("to")}
        keyHelp=${t("Leave it empty to keep each message's own.")} />
      <${CheckField} label=${t("Stop when done")} ...${field("endsWhenDone")}
        help=${t("Move only what the source holds at the start, then delete the shovel.")} />
    <//>`;
}

export const restartShovel = (shovel) =>
  askFirst({
    title: t("Restart the shovel “{name}”?", shovel),
    text: t("It connects to both ends anew. No message is lost."),
    verb: t("Restart"),
    isDangerous: false,
    async onSubmit() {
      await change("DELETE", path`shovels/vhost/${shovel.vhost}/${shovel.name}/restart`);
      return t("The shovel “{name}” was restarted.", shovel);
    },
  });

export const deleteShovel = (shovel) =>
  askFirst({
    title: t("Delete the shovel “{name}”?", shovel),
    text: t(
      "It stops at once. Messages that the destination has not confirmed stay in the source queue.",
    ),
    verb: t("Delete shovel"),
    async onSubmit() {
      await change("DELETE", shovelPath(shovel));
      return t("The shovel “{name}” was deleted.", shovel);
    },
  });
