// Confirming the import of a definitions file.
import { within } from "../lib/api.js";
import { count } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { dryRun, useImpact, withLosses } from "../lib/impact.js";
import { SECTION_TITLES } from "../lib/notes.js";
import { html } from "../lib/ui.js";
import { Facts, Notice } from "../parts/basics.js";
import { Dialog, openDialog } from "../parts/dialog.js";
import { Notes, SideEffects, warningOf } from "../parts/impact.js";

const query = { strict: true };

const changesIn = ({ created, replaced, unchanged }) =>
  [
    created > 0 && t("{amount} new", { amount: count(created) }),
    replaced > 0 && t("{amount} overwritten", { amount: count(replaced) }),
    unchanged > 0 && t("{amount} unchanged", { amount: count(unchanged) }),
  ]
    .filter(Boolean)
    .join(", ");

const sum = ({ sections }, key) =>
  Object.values(sections).reduce((total, section) => total + section[key], 0);

function ConfirmImport({ name, vhost, body, first }) {
  const answer = useImpact("POST", within("definitions", vhost), { body, query, first });
  const { imported } = answer.data;
  async function upload() {
    const impact = await answer.commit();
    const [created, replaced] = ["created", "replaced"].map((key) => sum(impact.imported, key));
    if (!created && !replaced) return [t("“{name}” changed nothing.", { name }), "info"];
    const changes = changesIn({ created, replaced });
    return withLosses(t("“{name}” was imported: {changes}.", { name, changes }), impact);
  }
  const facts = Object.entries(imported.sections).map(([section, changes]) => [
    SECTION_TITLES[section],
    changesIn(changes),
  ]);
  const title = vhost
    ? t("Import “{name}” into “{vhost}”?", { name, vhost })
    : t("Import “{name}”?", { name });
  return html`
    <${Dialog} title=${title} verb=${t("Import")} ...${warningOf(answer)} onSubmit=${upload}>
      <${Facts} facts=${facts} />
      <${Notice} tone=${sum(imported, "replaced") ? "warning" : "info"}>
        ${t("What exists under the same name is overwritten, but queues and exchanges keep their settings. What the file does not name stays.")}
      <//>
      <${SideEffects} answer=${answer} />
      <${Notes} notes=${imported.left_out} />
    <//>`;
}

/** Opens the dialog that confirms an import, or throws the broker's refusal of the file. */
export async function askToImport(file, vhost) {
  // A copy, so that what is imported is what was checked.
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Error(t("The file has changed, or cannot be read. Choose it again."));
  });
  const body = new Blob([bytes]);
  const first = await dryRun("POST", within("definitions", vhost), { body, query });
  openDialog(ConfirmImport, { name: file.name, vhost, body, first });
}
