// Setting and deleting a policy or an operator policy.
import { change, path, requireNew } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { policyKeys } from "../lib/known-arguments.js";
import { useApi } from "../lib/polling.js";
import { html } from "../lib/ui.js";
import { Notice } from "../parts/basics.js";
import { askFirst, Dialog } from "../parts/dialog.js";
import { SelectField, TextField, useForm, useSettled, VhostField } from "../parts/fields.js";
import { TableEditor, toRows, toTable } from "../parts/table-editor.js";

export const TARGETS = new Map([
  ["queues", t("Queues")],
  ["classic_queues", t("Classic queues")],
  ["quorum_queues", t("Quorum queues")],
  ["exchanges", t("Exchanges")],
  ["all", t("Queues and exchanges")],
]);
const DISCARDING_KEYS = ["max-length", "max-length-bytes", "expires"];

export const policyList = (isOperators) => (isOperators ? "operator-policies" : "policies");

/** How many queues the pattern matches, and what a length limit would cut from the longest. */
function Reach({ form: { vhost, pattern, rows } }) {
  const name = `(?-i:${useSettled(pattern)})`; // The list would ignore case, which a policy does not.
  const { data, error } = useApi(
    path`queues/${vhost}`,
    {
      name,
      use_regex: true,
      columns: "messages_ready",
      sort: "messages_ready",
      sort_reverse: true,
      page: 1,
      page_size: 500,
    },
    { every: 0 },
  );
  if (!data)
    return html`<small>${error?.message.includes("not valid") && t("The pattern is not valid.")}</small>`;
  const limit = parseInt(rows.find((row) => row.name === "max-length")?.text);
  const count = data.items.reduce(
    (sum, queue) => sum + Math.max(queue.messages_ready - limit, 0),
    0,
  );
  return html`
    <p>
      ${t("The pattern matches {count} {count|queue|queues} now.", { count: data.filtered_count })}${" "}
      ${count > 0 && html`<b>${t("At least {count} {count|message is|messages are} beyond this length limit.", { count })}</b>`}
    </p>`;
}

export function EditPolicy({ vhost, policy, isOperators }) {
  const known = policyKeys(isOperators);
  const [form, field] = useForm({
    vhost,
    name: "",
    pattern: "",
    priority: 0,
    "apply-to": "queues",
    ...policy,
    rows: toRows(policy?.definition ?? {}, known),
  });
  const targets = [...TARGETS].filter(([name]) => !isOperators || name !== "exchanges");
  async function save() {
    const list = path`${policyList(isOperators)}/${form.vhost}`;
    const definition = toTable(form.rows);
    if (!policy) await requireNew(list, form.name);
    await change("PUT", list + path`/${form.name}`, {
      definition,
      pattern: form.pattern,
      priority: Number(form.priority),
      "apply-to": form["apply-to"],
    });
    return t("The policy “{name}” is in effect.", form);
  }
  const title = isOperators ? t("New operator policy") : t("New policy");
  return html`
    <${Dialog} title=${policy ? t("Edit “{name}”", policy) : title} verb=${t("Save policy")} onSubmit=${save}>
      ${
        !policy &&
        html`
        <div class="beside">
          <${TextField} required label=${t("Name")} ...${field("name")} />
          <${VhostField} ...${field("vhost")} />
        </div>`
      }
      <${TextField} label=${t("Pattern")} ...${field("pattern")}
        help=${t("A regular expression that names must contain, such as ^orders. An empty one matches every name.")} />
      <div class="beside">
        <${SelectField} label=${t("Applies to")} options=${targets} ...${field("apply-to")} />
        <${TextField} required type="number" label=${t("Priority")} ...${field("priority")}
          help=${t("Of the policies that match, only the highest applies.")} />
      </div>
      <${TableEditor} label=${t("Definition")} addLabel=${t("Add a key")} known=${known} ...${field("rows")} />
      ${form.vhost && form["apply-to"] !== "exchanges" && html`<${Reach} form=${form} />`}
      ${
        form.rows.some((row) => DISCARDING_KEYS.includes(row.name)) &&
        html`
        <${Notice} tone="warning">
          ${t("It takes effect at once: matching queues can lose what is beyond a limit, or expire.")}
        <//>`
      }
    <//>`;
}

export const deletePolicy = (policy, isOperators) =>
  askFirst({
    title: t("Delete the policy “{name}”?", policy),
    text: t(
      "What it applies to falls back at once to the next policy that matches, or to its own arguments.",
    ),
    verb: t("Delete policy"),
    async onSubmit() {
      await change("DELETE", path`${policyList(isOperators)}/${policy.vhost}/${policy.name}`);
      return t("The policy “{name}” was deleted.", policy);
    },
  });
