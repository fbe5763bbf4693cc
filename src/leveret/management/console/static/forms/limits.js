// The limits of a user or a virtual host.
import { change } from "../lib/api.js";
import { useDraft } from "../lib/form.js";
import { count } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { useStored } from "../lib/stored.js";
import { html } from "../lib/ui.js";
import { Button, Card, Facts, Loaded } from "../parts/basics.js";
import { Dialog, openDialog } from "../parts/dialog.js";
import { TextField } from "../parts/fields.js";

const TITLES = {
  "max-connections": t("Connections"),
  "max-channels": t("Channels"),
  "max-queues": t("Queues"),
  "max-publishes-per-second": t("Publishes a second"),
  "max-bytes-per-second": t("Bytes a second"),
  "max-stored-bytes": t("Stored bytes"),
};
const RATES = ["max-publishes-per-second", "max-bytes-per-second"];

export const USER_LIMITS = ["max-connections", "max-channels", ...RATES];
export const VHOST_LIMITS = ["max-connections", "max-queues", ...RATES, "max-stored-bytes"];

const limitsIn = (list) => list?.[0]?.value ?? {};

function EditLimits({ source, names, shown }) {
  const stored = useStored(source);
  const limits = stored.value ? limitsIn(stored.value) : shown;
  const byName = (valueOf) => Object.fromEntries(names.map((name) => [name, valueOf(name)]));
  const [form, field, draft] = useDraft(
    source,
    byName((name) => String(limits[name] ?? "")),
  );
  async function save() {
    const body = byName((name) => (form[name] ? Number(form[name]) : -1));
    await stored.save((headers) => change("PUT", source, body, { headers }));
    return t("The limits were saved.");
  }
  return html`
    <${Dialog} title=${t("Limits")} verb=${t("Save limits")} draft=${draft} isReady=${stored.isReady}
      obstacle=${stored.error} onSubmit=${save}>
      ${names.map(
        (name) => html`
        <${TextField} type="number" min=${RATES.includes(name) ? 1 : 0} max=${Number.MAX_SAFE_INTEGER} label=${TITLES[name]} placeholder=${t("No limit")} ...${field(name)} />`,
      )}
      <small>${t("At a limit, new ones are refused. Those that exist stay.")}</small>
      <small>${t("At a limit on a rate, publishers wait. Nothing is refused.")}</small>
    <//>`;
}

export function Limits({ source, names }) {
  const answer = useApi(source);
  const limits = limitsIn(answer.data);
  const edit = html`<${Button} tone="small" disabled=${!answer.data}
    onClick=${() => openDialog(EditLimits, { source, names, shown: limits })}>${t("Set limits")}<//>`;
  const facts = names.map((name) => [
    TITLES[name],
    name in limits ? count(limits[name]) : t("No limit"),
  ]);
  return html`
    <${Card} title=${t("Limits")} actions=${edit}>
      <${Loaded} answer=${answer}>${() => html`<${Facts} facts=${facts} />`}<//>
    <//>`;
}
