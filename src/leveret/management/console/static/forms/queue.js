// Declaring, emptying, moving and deleting a queue.
import { change, path, queuePath, requireNew } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { QUEUE_ARGUMENTS } from "../lib/known-arguments.js";
import { useApi } from "../lib/polling.js";
import { go, href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { usePlaces } from "../lib/user.js";
import { Loaded, Notice } from "../parts/basics.js";
import { Dialog, Loss } from "../parts/dialog.js";
import {
  CheckField,
  NameField,
  SelectField,
  TextField,
  useForm,
  VhostField,
} from "../parts/fields.js";
import { TableEditor, toTable } from "../parts/table-editor.js";

const TYPES = [["", t("The virtual host's default")], "classic", "quorum"];

/** Asked for anew, because the count in a question must be that of the moment. */
const useCounts = (queue) => useApi(queuePath(queue));

const waitingIn = (queue) => queue.messages_ready + queue.messages_delayed;

export function NewQueue({ vhost }) {
  const [form, field] = useForm({
    vhost,
    name: "",
    type: "",
    node: "",
    durable: true,
    autoDelete: false,
    rows: [],
  });
  const { nodes } = usePlaces();
  async function declare() {
    const type = form.type && { "x-queue-type": form.type };
    const table = { ...type, ...toTable(form.rows) };
    await requireNew(path`queues/${form.vhost}`, form.name);
    await change("PUT", queuePath(form), {
      durable: form.durable,
      auto_delete: form.autoDelete,
      arguments: table,
      node: form.node || null,
    });
    go(href(["queues", form.vhost, form.name]));
    return t("The queue “{name}” was created.", form);
  }
  return html`
    <${Dialog} title=${t("New queue")} verb=${t("Create queue")} onSubmit=${declare}>
      <div class="beside">
        <${TextField} required label=${t("Name")} ...${field("name")} />
        <${VhostField} ...${field("vhost")} />
      </div>
      <${SelectField} label=${t("Type")} options=${TYPES} ...${field("type")}
        help=${t("A quorum queue is always durable, stores every message on disk and counts deliveries. In a cluster it has three copies.")} />
      ${
        nodes.length > 1 &&
        html`<${SelectField} label=${t("Node")} options=${[["", t("As its locator says")], ...nodes]}
          ...${field("node")} help=${t("Where the queue lives, or is led from if it is replicated.")} />`
      }
      <${CheckField} label=${t("Durable")} ...${field("durable")}
        help=${t("The queue and its persistent messages outlive a restart.")} />
      <${CheckField} label=${t("Auto-delete")} ...${field("autoDelete")}
        help=${t("The queue is deleted, with its messages, when its last consumer goes.")} />
      <${TableEditor} label=${t("Arguments")} addLabel=${t("Add an argument")}
        known=${QUEUE_ARGUMENTS} ...${field("rows")} />
    <//>`;
}

export function PurgeQueue({ queue }) {
  const answer = useCounts(queue);
  async function purge() {
    await change("DELETE", `${queuePath(queue)}/contents`);
    return t("The queue “{name}” was purged.", queue);
  }
  return html`
    <${Dialog} isDangerous title=${t("Purge the queue “{name}”?", queue)} verb=${t("Purge queue")}
      isReady=${Boolean(answer.data)} onSubmit=${purge}>
      <${Loaded} answer=${answer}>${(now) => html`
        <${Loss} count=${waitingIn(now)} />
        <p>${t("Nothing is dead-lettered. Unacknowledged messages stay with their consumers.")}</p>`}
      <//>
    <//>`;
}

export function DeleteQueue({ queue }) {
  const answer = useCounts(queue);
  const lost = (now) => waitingIn(now) + now.messages_unacknowledged;
  async function remove() {
    // If it was shown as empty, a message that has come since must not be lost unannounced.
    const query = { "if-empty": lost(answer.data) === 0 };
    await change("DELETE", queuePath(queue), undefined, { query });
    go(href(["queues"], { vhost: queue.vhost }));
    return t("The queue “{name}” was deleted.", queue);
  }
  return html`
    <${Dialog} isDangerous title=${t("Delete the queue “{name}”?", queue)} verb=${t("Delete queue")}
      isReady=${Boolean(answer.data)} onSubmit=${remove}>
      <${Loaded} answer=${answer}>${(now) => html`
        <${Loss} count=${lost(now)} />
        <p>${
          now.consumers
            ? t("Its bindings go too, and {count} {count|consumer is|consumers are} cancelled.", {
                count: now.consumers,
              })
            : t("Its bindings go too.")
        }</p>`}
      <//>
    <//>`;
}

export function MoveMessages({ queue, sendsBack }) {
  const answer = useCounts(queue);
  const [form, field] = useForm({ destination: "", origin: "", count: "" });
  const queues = path`queues/${queue.vhost}`;
  async function move() {
    const { moved, skipped, problem } = await change("POST", `${queuePath(queue)}/move`, {
      destination: sendsBack ? null : form.destination,
      origin: form.origin || null,
      count: form.count ? Number(form.count) : null,
    });
    const done = t("Moved {moved} {moved|message|messages}.", { moved });
    if (problem) throw new Error(`${done} ${t("Then it stopped: {problem}", { problem })}`);
    const left = t("{skipped} stayed, having died elsewhere, in a queue that is gone, or never.", {
      skipped,
    });
    if (skipped && !moved) throw new Error(`${done} ${left}`);
    return skipped ? `${done} ${left}` : done;
  }
  return html`
    <${Dialog} title=${sendsBack ? t("Send dead letters back") : t("Move messages")}
      verb=${sendsBack ? t("Send back") : t("Move")} isReady=${Boolean(answer.data)} onSubmit=${move}>
      <${Loaded} answer=${answer}>${(now) => html`
        <${Notice}>
          ${t(
            "This moves up to {count} {count|message|messages} out of “{name}”. None is lost, even in a crash.",
            { count: Math.min(now.messages_ready, form.count || Infinity), name: queue.name },
          )}
        <//>`}
      <//>
      ${
        sendsBack
          ? html`<${NameField} source=${queues} label=${t("Only those that died in")} ...${field("origin")}
            placeholder=${t("Any queue")} help=${t("Each goes back to the queue that it last died in.")} />`
          : html`<${NameField} required source=${queues} label=${t("To the queue")} ...${field("destination")} />`
      }
      <${TextField} type="number" min="1" label=${t("How many")} placeholder=${t("All")} ...${field("count")}
        help=${t("They are taken from the head of the queue.")} />
    <//>`;
}
