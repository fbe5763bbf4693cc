// Moving a classic queue to another node, and converting it to a quorum queue.
import { change, queuePath } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { html, useState } from "../lib/ui.js";
import { usePlaces } from "../lib/user.js";
import { Dialog } from "../parts/dialog.js";
import { CheckField, SelectField } from "../parts/fields.js";

/** Whether the queue is of a kind that can be moved or converted. The API has the last word. */
export const isRelocatable = ({ type, durable, exclusive, name }) =>
  type === "classic" &&
  durable &&
  !exclusive &&
  name !== "leveret.parked" &&
  !name.startsWith("mqtt-subscription-");

export function MoveQueue({ queue }) {
  const others = usePlaces().nodes.filter((node) => node !== queue.node);
  const [node, setNode] = useState(others[0]);
  async function move() {
    await change("POST", `${queuePath(queue)}/relocate`, { node });
    return t("The queue “{name}” is moving to node “{node}”.", { name: queue.name, node });
  }
  return html`
    <${Dialog} title=${t("Move the queue “{name}” to another node", queue)} verb=${t("Move queue")} onSubmit=${move}>
      <p>${t("Its messages, bindings and consumers go along. Publishing carries on, and deliveries pause briefly at the end.")}</p>
      <${SelectField} required name="node" label=${t("Node")} options=${others} value=${node} onChange=${setNode} />
    <//>`;
}

export function CancelQueueMove({ queue }) {
  async function cancel() {
    await change("POST", `${queuePath(queue)}/relocate`, { node: queue.node });
    return t("The queue “{name}” stays on node “{node}”.", queue);
  }
  return html`
    <${Dialog} title=${t("Keep the queue “{name}” on node “{node}”?", queue)} verb=${t("Keep it there")} onSubmit=${cancel}>
      <p>${t("What has been copied to node “{moving_to}” is deleted. No message is lost.", queue)}</p>
    <//>`;
}

export function ConvertQueue({ queue }) {
  const [force, setForce] = useState(false);
  async function convert() {
    await change("POST", `${queuePath(queue)}/convert`, { force });
    return t("The queue “{name}” is now a quorum queue.", queue);
  }
  return html`
    <${Dialog} isDangerous title=${t("Convert “{name}” to a quorum queue?", queue)} verb=${t("Convert queue")} onSubmit=${convert}>
      <p>${t("It keeps its messages, bindings and consumers, and its clients can declare it as before. This cannot be undone.")}</p>
      <${CheckField} name="force" label=${t("Even if other policies then apply")} value=${force} onChange=${setForce}
        help=${t("A policy for quorum queues may set other limits, or another dead-letter exchange.")} />
    <//>`;
}
