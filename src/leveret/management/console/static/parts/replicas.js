// Shows a replicated queue's replicas.
import { t } from "../lib/i18n.js";
import { html } from "../lib/ui.js";
import { Badge, Badges } from "./basics.js";

function standing(queue, node) {
  if (!queue.online.includes(node)) return ["error", t("Down")];
  if (!queue.in_sync.includes(node)) return ["warning", t("Behind")];
  return ["good", node === queue.leader ? t("Leader") : t("In sync")];
}

export function Replicas({ queue }) {
  const badge = (node) => {
    const [tone, title] = standing(queue, node);
    return html`<${Badge} tone=${tone}>${node}: ${title}<//>`;
  };
  return html`<${Badges}>${queue.members.map(badge)}<//>`;
}

export function placeOf(queue) {
  if (queue.members.length < 2) return queue.node;
  const counts = { synced: queue.in_sync.length, total: queue.members.length };
  return html`${queue.leader || t("No leader")}<small>${t("{synced} of {total} in sync", counts)}</small>`;
}
