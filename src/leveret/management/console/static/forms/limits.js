// The limits of a user or a virtual host.
import { change } from "../lib/api.js";
import { count } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { html } from "../lib/ui.js";
import { Button, Card, Facts, Loaded } from "../parts/basics.js";
import { Dialog, openDialog } from "../parts/dialog.js";
import { TextField, useForm } from "../parts/fields.js";

const TITLES = {
  "max-connections": t("Connections"),
  "max-channels": t("Channels"),
  "max-queues": t("Queues"),
};

function EditLimits({ source, names, limits }) {
  const [form, field] = useForm(Object.fromEntries(names.map((n) => [n, String(limits[n] ?? "")])));
  async function save() {
    for (const name of names) {
      await change("PUT", `${source}/${name}`, { value: form[name] ? Number(form[name]) : -1 });
    }
    return t("The limits were saved.");
  }
  return html`
    <${Dialog} title=${t("Limits")} verb=${t("Save limits")} onSubmit=${save}>
      ${names.map(
        (name) => html`
        <${TextField} type="number" min="0" label=${TITLES[name]} placeholder=${t("No limit")} ...${field(name)} />`,
      )}
      <small>${t("At a limit, new ones are refused. Those that exist stay.")}</small>
    <//>`;
}

export function Limits({ source, names }) {
  const answer = useApi(source);
  const limits = answer.data?.[0]?.value ?? {};
  const edit = html`<${Button} tone="small" disabled=${!answer.data}
    onClick=${() => openDialog(EditLimits, { source, names, limits })}>${t("Set limits")}<//>`;
  const facts = names.map((name) => [
    TITLES[name],
    name in limits ? count(limits[name]) : t("No limit"),
  ]);
  return html`
    <${Card} title=${t("Limits")} actions=${edit}>
      <${Loaded} answer=${answer}>${() => html`<${Facts} facts=${facts} />`}<//>
    <//>`;
}
