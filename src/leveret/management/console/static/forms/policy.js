// Setting and deleting a policy or an operator policy.
import { path } from "../lib/api.js";
import { useDraft } from "../lib/form.js";
import { t, visible } from "../lib/i18n.js";
import { useImpact, withLosses } from "../lib/impact.js";
import { policyKeys } from "../lib/known-arguments.js";
import { fieldError } from "../lib/refusals.js";
import { useStored } from "../lib/stored.js";
import { html } from "../lib/ui.js";
import { Notice } from "../parts/basics.js";
import { Dialog } from "../parts/dialog.js";
import { NameField, SelectField, TextField, VhostField } from "../parts/fields.js";
import { inWords, Removal, SideEffects, warningOf } from "../parts/impact.js";
import { draftTable, TableEditor, toRows, toTable } from "../parts/table-editor.js";

export const TARGETS = new Map([
  ["queues", t("Queues")],
  ["classic_queues", t("Classic queues")],
  ["quorum_queues", t("Quorum queues")],
  ["exchanges", t("Exchanges")],
  ["all", t("Queues and exchanges")],
]);
const DISCARDING_KEYS = ["max-length", "max-length-bytes", "expires", "message-ttl"];
// Placeholders for the dry run, until the form has a name and a definition.
const UNNAMED = "…";
const NO_LIMIT = { "max-length": Number.MAX_SAFE_INTEGER };

export const policyList = (isOperators) => (isOperators ? "operator-policies" : "policies");

const policyPath = ({ vhost, name }, isOperators) =>
  path`${policyList(isOperators)}/${vhost}/${name}`;

/** Where a policy applies, and where it matches but loses to another. */
function reachText({ queues, exchanges, outranked, outranked_by: winners }) {
  const things = [
    queues > 0 && t("{count} {count|queue|queues}", { count: queues }),
    exchanges > 0 && t("{count} {count|exchange|exchanges}", { count: exchanges }),
  ].filter(Boolean);
  const applies = things.length
    ? t("It applies to {things} now.", { things: inWords(things) })
    : t("It applies to nothing now.");
  if (!outranked) return applies;
  const policies = inWords(winners.map((name) => t("“{name}”", { name })));
  return `${applies} ${t("For {count} that it matches, it loses to {policies}.", { count: outranked, policies })}`;
}

const toneOf = ({ queues, exchanges, outranked }, usual) =>
  outranked || queues + exchanges === 0 ? "warning" : usual;

const Reach = ({ reach }) => html`
  <${Notice} tone=${toneOf(reach, "info")}>
    ${reachText(reach)}
    ${reach.names.length > 0 && html`<small class="name">${reach.names.map(visible).join(", ")}</small>`}
  <//>`;

export function EditPolicy({ vhost, policy, isOperators }) {
  const known = policyKeys(isOperators);
  const stored = useStored(policy && policyPath(policy, isOperators));
  const current = stored.value ?? policy;
  const subject = [policyList(isOperators), policy?.vhost ?? vhost, policy?.name];
  const [form, field, draft] = useDraft(subject, {
    vhost,
    name: "",
    pattern: "",
    priority: 0,
    "apply-to": "queues",
    ...current,
    definition: toRows(current?.definition ?? {}, known),
  });
  const targets = [...TARGETS].filter(([name]) => !isOperators || name !== "exchanges");
  const definition = draftTable(form, "definition");
  const target = form.vhost && policyPath({ ...form, name: form.name || UNNAMED }, isOperators);
  const impact = useImpact("PUT", definition && target, {
    body: {
      definition: form.definition.length ? definition : NO_LIMIT,
      pattern: form.pattern,
      priority: typeof form.priority === "string" ? Number(form.priority) : form.priority,
      "apply-to": form["apply-to"],
    },
  });
  async function save() {
    toTable(form, "definition"); // Throws if the table is invalid.
    if (!form.definition.length)
      throw fieldError("definition", t("A policy needs at least one key."));
    const done = await stored.save(impact.commit, form.name);
    const text = `${t("The policy “{name}” was saved.", form)} ${reachText(done.reach)}`;
    return [withLosses(text, done), toneOf(done.reach, "good")];
  }
  const title = isOperators ? t("New operator policy") : t("New policy");
  return html`
    <${Dialog} title=${policy ? t("Edit “{name}”", policy) : title} verb=${t("Save policy")} draft=${draft}
      ...${warningOf(impact)} isReady=${stored.isReady} obstacle=${stored.error} onSubmit=${save}>
      ${
        !policy &&
        html`
        <div class="beside">
          <${NameField} required label=${t("Name")} ...${field("name")} />
          <${VhostField} ...${field("vhost")} />
        </div>`
      }
      <${TextField} label=${t("Pattern")} ...${field("pattern")}
        warning=${impact.error?.field === "pattern" && impact.error.message}
        help=${t("A regular expression that names must contain, such as ^orders. An empty one matches every name.")} />
      <div class="beside">
        <${SelectField} label=${t("Applies to")} options=${targets} ...${field("apply-to")} />
        <${TextField} required type="number" label=${t("Priority")} ...${field("priority")}
          help=${t("Of the policies that match, only the highest applies.")} />
      </div>
      <${TableEditor} label=${t("Definition")} addLabel=${t("Add a key")} known=${known} ...${field("definition")} />
      ${impact.data && html`<${Reach} reach=${impact.data.reach} />`}
      <${SideEffects} answer=${impact} own="policies" />
      ${
        form.definition.some((row) => DISCARDING_KEYS.includes(row.name)) &&
        html`
        <small>${t("It takes effect at once: matching queues can lose what is beyond a limit, or expire.")}</small>`
      }
    <//>`;
}

export const DeletePolicy = ({ policy, isOperators }) => html`
  <${Removal} target=${policyPath(policy, isOperators)} own="policies" verb=${t("Delete policy")}
    title=${t("Delete the policy “{name}”?", policy)} done=${t("The policy “{name}” was deleted.", policy)}>
    <p>${t("What it applies to falls back at once to the next policy that matches, or to its own arguments.")}</p>
  <//>`;
