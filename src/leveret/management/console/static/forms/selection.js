// Removing, moving or copying the messages of one queue that match `where`.
import { change, path } from "../lib/api.js";
import { newId } from "../lib/bytes.js";
import { useDraft } from "../lib/form.js";
import { t } from "../lib/i18n.js";
import { dryRun, requireHarmless, useImpact } from "../lib/impact.js";
import { toJson } from "../lib/json.js";
import { useRequest } from "../lib/request.js";
import { useNamed } from "../lib/stored.js";
import { html } from "../lib/ui.js";
import { Loaded, Notice } from "../parts/basics.js";
import { Dialog } from "../parts/dialog.js";
import { CheckField, NameField } from "../parts/fields.js";
import { Notes } from "../parts/impact.js";
import { report } from "./move.js";

const Gone = () => html`<${Notice}>
  ${t("There is nothing to take: a consumer may have it, or it has left the queue.")}<//>`;

/** `source` is the path of the queue, or of the delayed exchange, that is called `name`. */
export function RemoveMatches({ source, name, where }) {
  const answer = useImpact("POST", `${source}/remove`, { body: { where } });
  async function remove() {
    const { removed: count } = await answer.commit();
    return t("{count} {count|message was|messages were} discarded.", { count });
  }
  return html`
    <${Dialog} isDangerous title=${t("Remove from “{name}”?", { name })} verb=${t("Remove")}
      isReady=${answer.data?.matched > 0} onSubmit=${remove}>
      <${Loaded} answer=${answer}>${({ matched: count }) =>
        count
          ? html`<${Notice} tone="warning">
            <b>${t("{count} {count|message|messages} will be lost.", { count })}</b>${" "}
            ${t("The others keep their order.")}<//>`
          : html`<${Gone} />`}<//>
    <//>`;
}

/** With `onlyCopies`, the messages cannot leave their queue. */
export function MoveMatches({ vhost, source, name, where, onlyCopies }) {
  const queues = path`queues/${vhost}`;
  const [form, field, draft] = useDraft(["move matches", source], { destination: "", copy: false });
  const body = { destination: form.destination, where, copy: Boolean(onlyCopies || form.copy) };
  const destination = useNamed(queues, form.destination);
  const askRisks = (signal) => dryRun("POST", `${source}/move`, { body, signal });
  const risks = useRequest(destination && toJson(body), askRisks);
  async function move() {
    const impact = risks.data ?? (await askRisks());
    if (!risks.data) {
      risks.put(impact);
      requireHarmless(impact);
    }
    const request = { ...body, count: impact.matched, id: newId() };
    return report(await change("POST", `${source}/move`, request));
  }
  const count = risks.data?.matched;
  const values = { count, name };
  return html`
    <${Dialog} title=${body.copy ? t("Copy messages") : t("Move messages")} draft=${draft}
      verb=${body.copy ? t("Copy") : t("Move")} isReady=${count !== 0} onSubmit=${move}>
      <${NameField} required source=${queues} kind="queue" label=${t("To the queue")} ...${field("destination")}
        warning=${destination === null && t("There is no queue “{name}”.", { name: form.destination })} />
      ${!onlyCopies && html`<${CheckField} label=${t("Copy, and leave the originals")} ...${field("copy")} />`}
      ${count === 0 && html`<${Gone} />`}
      ${
        count > 0 &&
        html`<${Notice}>${
          body.copy
            ? t("This copies {count} {count|message|messages} of “{name}”.", values)
            : t("This moves up to {count} {count|message|messages} out of “{name}”.", values)
        }<//>`
      }
      <${Notes} notes=${risks.data?.notes ?? []} />
    <//>`;
}
