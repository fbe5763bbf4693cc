// Declaring, pausing, emptying and deleting a queue.
import { change, queuePath } from "../lib/api.js";
import { useDraft } from "../lib/form.js";
import { t } from "../lib/i18n.js";
import { QUEUE_ARGUMENTS } from "../lib/known-arguments.js";
import { go, href } from "../lib/router.js";
import { create } from "../lib/stored.js";
import { html } from "../lib/ui.js";
import { usePlaces } from "../lib/user.js";
import { Dialog } from "../parts/dialog.js";
import { CheckField, NameField, SelectField, VhostField } from "../parts/fields.js";
import { Removal } from "../parts/impact.js";
import { TableEditor, toTable } from "../parts/table-editor.js";

const TYPES = [["", t("The virtual host's default")], "classic", "quorum", "stream"];

export function NewQueue({ vhost }) {
  const [form, field, draft] = useDraft(["queue", vhost], {
    vhost,
    name: "",
    type: "",
    node: "",
    durable: true,
    auto_delete: false,
    arguments: [],
  });
  const { nodes } = usePlaces();
  async function declare() {
    const type = form.type && { "x-queue-type": form.type };
    const table = { ...type, ...toTable(form, "arguments") };
    await create(queuePath(form), form.name, {
      durable: form.durable,
      auto_delete: form.auto_delete,
      arguments: table,
      node: form.node || null,
    });
    go(href(["queues", form.vhost, form.name]));
    return t("The queue “{name}” was created.", form);
  }
  return html`
    <${Dialog} title=${t("New queue")} verb=${t("Create queue")} draft=${draft} onSubmit=${declare}>
      <div class="beside">
        <${NameField} required label=${t("Name")} ...${field("name")} />
        <${VhostField} right="configure" ...${field("vhost")} />
      </div>
      <${SelectField} label=${t("Type")} options=${TYPES} ...${field("type")}
        help=${t("A quorum queue is always durable, stores every message on disk and counts deliveries. In a cluster it has three replicas.")} />
      ${
        nodes.length > 1 &&
        html`<${SelectField} label=${t("Node")} options=${[["", t("As its locator says")], ...nodes]}
          ...${field("node")} help=${t("Where the queue lives, or is led from if it is replicated.")} />`
      }
      <${CheckField} label=${t("Durable")} ...${field("durable")}
        help=${t("The queue and its persistent messages outlive a restart.")} />
      <${CheckField} label=${t("Auto-delete")} ...${field("auto_delete")}
        help=${t("The queue is deleted, with its messages, when its last consumer goes.")} />
      <${TableEditor} label=${t("Arguments")} addLabel=${t("Add an argument")}
        known=${QUEUE_ARGUMENTS} ...${field("arguments")} />
    <//>`;
}

export function PauseQueue({ queue }) {
  async function pause() {
    await change("PUT", `${queuePath(queue)}/pause`);
    return t("The queue “{name}” was paused.", queue);
  }
  return html`
    <${Dialog} title=${t("Pause the queue “{name}”?", queue)} verb=${t("Pause queue")} onSubmit=${pause}>
      <p>${t("Consumers stay connected, and get nothing until you resume it. It still takes messages, and they still expire.")}</p>
    <//>`;
}

export function ResumeQueue({ queue }) {
  async function resume() {
    await change("PUT", `${queuePath(queue)}/resume`);
    return t("The queue “{name}” was resumed.", queue);
  }
  return html`
    <${Dialog} title=${t("Resume the queue “{name}”?", queue)} verb=${t("Resume queue")} onSubmit=${resume}>
      <p>${t("Consumers get the backlog as fast as they take it, unless the queue has a delivery rate.")}</p>
    <//>`;
}

export const PurgeQueue = ({ queue }) => html`
  <${Removal} target="${queuePath(queue)}/contents" title=${t("Purge the queue “{name}”?", queue)}
    verb=${t("Purge queue")} done=${t("The queue “{name}” was purged.", queue)}>
    <p>${t("Nothing is dead-lettered. Unacknowledged messages stay with their consumers.")}</p>
  <//>`;

export const DeleteQueue = ({ queue }) => html`
  <${Removal} target=${queuePath(queue)} own="queues" title=${t("Delete the queue “{name}”?", queue)}
    verb=${t("Delete queue")} done=${t("The queue “{name}” was deleted.", queue)}
    leadsTo=${href(["queues"], { vhost: queue.vhost })} />`;
