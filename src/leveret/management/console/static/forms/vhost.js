// Creating, changing and deleting a virtual host.
import { change, path, requireNew } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { go, href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Loaded } from "../parts/basics.js";
import { Dialog, Loss } from "../parts/dialog.js";
import { SelectField, TextField, useForm } from "../parts/fields.js";

export function EditVhost({ current }) {
  const [form, field] = useForm({
    name: current?.name ?? "",
    description: current?.description ?? "",
    tags: current?.tags.join(", ") ?? "",
    default_queue_type: current?.default_queue_type || "classic",
  });
  async function save() {
    const { name, ...body } = form;
    if (!current) await requireNew("vhosts", name);
    await change("PUT", path`vhosts/${name}`, body);
    if (!current) go(href(["vhosts", name]));
    return t("The virtual host “{name}” was saved.", form);
  }
  return html`
    <${Dialog} title=${current ? t("Edit “{name}”", current) : t("New virtual host")}
      verb=${t("Save virtual host")} onSubmit=${save}>
      ${
        !current &&
        html`<${TextField} required label=${t("Name")} ...${field("name")}
        help=${t("It has its own queues, exchanges and permissions. You get every permission in it.")} />`
      }
      <${TextField} label=${t("Description")} ...${field("description")} />
      <${TextField} label=${t("Tags")} help=${t("Your own labels, with commas between them.")} ...${field("tags")} />
      <${SelectField} label=${t("Default queue type")} options=${["classic", "quorum"]}
        help=${t("For queues that are declared without a type.")} ...${field("default_queue_type")} />
    <//>`;
}

export function DeleteVhost({ name }) {
  const answer = useApi(path`vhosts/${name}`);
  const [form, field] = useForm({ typed: "" });
  async function remove() {
    await change("DELETE", path`vhosts/${name}`);
    go(href(["vhosts"]));
    return t("The virtual host “{name}” was deleted.", { name });
  }
  return html`
    <${Dialog} isDangerous title=${t("Delete the virtual host “{name}”?", { name })}
      verb=${t("Delete virtual host")} isReady=${Boolean(answer.data) && form.typed === name} onSubmit=${remove}>
      <${Loaded} answer=${answer}>${(now) => html`<${Loss} count=${now.messages + now.messages_delayed} />`}<//>
      <p>${t("All its queues, exchanges, policies and permissions go too, and its connections are closed.")}</p>
      <${TextField} label=${t("Type its name to confirm")} ...${field("typed")} />
    <//>`;
}
