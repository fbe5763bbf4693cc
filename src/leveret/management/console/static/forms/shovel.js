// Creating, changing, restarting and deleting a shovel.
import { change, path } from "../lib/api.js";
import { useDraft } from "../lib/form.js";
import { t } from "../lib/i18n.js";
import { useImpact, withLosses } from "../lib/impact.js";
import { SHOVEL_KEYS } from "../lib/known-arguments.js";
import { useNamed, useStored } from "../lib/stored.js";
import { html } from "../lib/ui.js";
import { askFirst, Dialog } from "../parts/dialog.js";
import { CheckField, NameField, SelectField, TextField, VhostField } from "../parts/fields.js";
import { Removal, SideEffects, warningOf } from "../parts/impact.js";
import { draftTable, TableEditor, toRows, toTable } from "../parts/table-editor.js";
import { KINDS } from "./binding.js";

const SIDES = ["src", "dest"];
// The keys that have fields of their own.
const END_KEY = /^(src|dest)-(uri|queue|exchange|exchange-key|address|protocol)$|^src-predeclared$/;
const END_KINDS = [...KINDS, ["address", t("AMQP 1.0 address")]];

const shovelPath = ({ vhost, name }) => path`parameters/shovel/${vhost}/${name}`;
const localUri = (vhost) => `amqp:///${encodeURIComponent(vhost)}`;

function kindOf(value, side) {
  if (value[`${side}-address`]) return "address";
  return `${side}-uri` in value && !value[`${side}-queue`] ? "exchange" : "queue";
}

/** The form's values for a parameter's value. */
function formOf(value) {
  const ending = value["src-delete-after"];
  const isOther = ([key]) =>
    !END_KEY.test(key) && (key !== "src-delete-after" || typeof ending === "number");
  const ends = SIDES.flatMap((side) => [
    [`${side}-uri`, [value[`${side}-uri`] ?? []].flat().join(" ")],
    [`${side}-kind`, kindOf(value, side)],
    [`${side}-name`, value[`${side}-${kindOf(value, side)}`] ?? ""],
    [`${side}-key`, value[`${side}-exchange-key`] ?? ""],
  ]);
  return {
    ...Object.fromEntries(ends),
    createsSource: !value["src-predeclared"],
    endsWhenDone: ending === "queue-length",
    value: toRows(Object.fromEntries(Object.entries(value).filter(isOther)), SHOVEL_KEYS),
  };
}

/** The parameter's keys for one end. Those of an end that was not edited stay as they were. */
function keysOf(side, form, stored) {
  const initial = formOf(stored ?? {});
  const given = (part) => form[`${side}-${part}`];
  const uris = (given("uri").trim() || localUri(form.vhost)).split(/\s+/);
  const uri = { [`${side}-uri`]: uris.length > 1 ? uris : uris[0] };
  if (
    stored &&
    ["kind", "name", "key"].every((part) => given(part) === initial[`${side}-${part}`])
  ) {
    const keys = ["queue", "exchange", "exchange-key", "address", "protocol"];
    const names = keys.map((key) => `${side}-${key}`);
    return { ...uri, ...Object.fromEntries(names.map((name) => [name, stored[name]])) };
  }
  const hasKey = given("kind") === "exchange" && (given("key") || side === "src");
  return {
    ...uri,
    [`${side}-${given("kind")}`]: given("name"),
    ...(given("kind") === "address" && { [`${side}-protocol`]: "amqp10" }),
    ...(hasKey && { [`${side}-exchange-key`]: given("key") }),
  };
}

function valueOf(form, stored, others) {
  const waitsForSource = form["src-kind"] !== "exchange" && !form.createsSource;
  return {
    ...others,
    ...keysOf("src", form, stored),
    ...keysOf("dest", form, stored),
    ...(waitsForSource && { "src-predeclared": true }),
    ...(form.endsWhenDone && { "src-delete-after": "queue-length" }),
  };
}

function End({ side, form, field, title, keyLabel, keyHelp, isNameRequired = true, children }) {
  const [uri, kind, name] = ["uri", "kind", "name"].map((part) => form[`${side}-${part}`]);
  const isHere = form.vhost && ["", localUri(form.vhost)].includes(uri);
  const list = isHere && kind !== "address" && path`${kind}s/${form.vhost}`;
  const isCreated = kind === "queue" && (side === "dest" || form.createsSource);
  const isMissing = useNamed(list, name) === null && !isCreated;
  const missing =
    kind === "queue"
      ? t("There is no queue “{name}”.", { name })
      : t("There is no exchange “{name}”.", { name });
  // Each input is named as the API names it in a refusal.
  return html`
    <fieldset>
      <legend>${title}</legend>
      <${TextField} label="URI" placeholder="amqp://user:password@host/vhost" ...${field(`${side}-uri`)}
        name="value.${side}-uri" help=${t("Leave it empty for this virtual host of this broker.")} />
      <div class="beside">
        <${NameField} required=${isNameRequired} source=${list} kind=${kind} ...${field(`${side}-name`)}
          name="value.${side}-${kind}" label=${new Map(END_KINDS).get(kind)}
          warning=${isMissing && `${missing} ${t("The shovel will wait for it.")}`} />
        <${SelectField} label=${t("Kind")} options=${END_KINDS} ...${field(`${side}-kind`)} />
      </div>
      ${
        kind === "exchange"
          ? html`<${TextField} label=${keyLabel} help=${keyHelp} ...${field(`${side}-key`)} name="value.${side}-exchange-key" />`
          : children
      }
    </fieldset>`;
}

export function EditShovel({ vhost, shovel }) {
  const stored = useStored(shovel && shovelPath(shovel));
  const current = stored.value?.value;
  const [form, field, draft] = useDraft(["shovel", shovel?.vhost ?? vhost, shovel?.name], {
    vhost: shovel?.vhost ?? vhost,
    name: shovel?.name ?? "",
    ...formOf(current ?? { "src-predeclared": true }),
  });
  const others = draftTable(form, "value");
  const needsDestination = !shovel || form["dest-kind"] !== "exchange";
  const isWhole =
    stored.isReady &&
    others &&
    form.vhost &&
    form.name &&
    form["src-name"] &&
    (form["dest-name"] || !needsDestination);
  const impact = useImpact("PUT", isWhole && shovelPath(form), {
    body: { value: valueOf(form, current, others) },
    // Creating the destination queue is normal, and needs no second confirmation.
    isExpected: ({ code, parameters }) =>
      code === "shovel_creates_queue" && parameters.queue === form["dest-name"],
  });
  async function save() {
    toTable(form, "value"); // Throws if the table is invalid.
    const done = await stored.save(impact.commit, form.name);
    return withLosses(
      t("The shovel “{name}” was saved. The list shows whether it runs.", form),
      done,
    );
  }
  const ends = { form, field };
  return html`
    <${Dialog} title=${shovel ? t("Edit “{name}”", shovel) : t("New shovel")} draft=${draft}
      verb=${shovel ? t("Save shovel") : t("Create shovel")} isReady=${stored.isReady}
      ...${warningOf(impact)} obstacle=${stored.error} onSubmit=${save}>
      ${
        !shovel &&
        html`
        <div class="beside">
          <${NameField} required label=${t("Name")} ...${field("name")} />
          <${VhostField} ...${field("vhost")} />
        </div>`
      }
      ${
        stored.isReady &&
        html`
        <${End} side="src" title=${t("Source")} keyLabel=${t("Binding key")} ...${ends}
          keyHelp=${t("The shovel binds a queue of its own with this key.")}>
          <${CheckField} label=${t("Create it if it is missing")} ...${field("createsSource")} />
        <//>
        <${End} side="dest" title=${t("Destination")} keyLabel=${t("Routing key")} ...${ends}
          keyHelp=${t("Leave it empty to keep each message's own.")} isNameRequired=${needsDestination} />
        <${CheckField} label=${t("Stop when done")} ...${field("endsWhenDone")}
          help=${t("Move only what the source holds at the start, then delete the shovel.")} />
        <${TableEditor} label=${t("Further settings")} addLabel=${t("Add a key")} known=${SHOVEL_KEYS} ...${field("value")} />`
      }
      <${SideEffects} answer=${impact} own="shovels" />
    <//>`;
}

export const restartShovel = (shovel) =>
  askFirst({
    title: t("Restart the shovel “{name}”?", shovel),
    text: t(
      "It connects to both ends anew. With the ack-mode on-confirm, which is the default, no message is lost.",
    ),
    verb: t("Restart"),
    isDangerous: false,
    async onSubmit() {
      await change("DELETE", path`shovels/vhost/${shovel.vhost}/${shovel.name}/restart`);
      return t("The shovel “{name}” was restarted.", shovel);
    },
  });

export const DeleteShovel = ({ shovel }) => html`
  <${Removal} isQuiet target=${shovelPath(shovel)} own="shovels" verb=${t("Delete shovel")}
    title=${t("Delete the shovel “{name}”?", shovel)} done=${t("The shovel “{name}” was deleted.", shovel)}>
    <p>${t("It stops at once.")}</p>
  <//>`;
