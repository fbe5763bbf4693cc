import { NewQueue } from "../forms/queue.js";
import { within } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { setQuery, useRoute } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { useHasRight } from "../lib/user.js";
import { Choices, Empty, Features, Page } from "../parts/basics.js";
import { placeOf } from "../parts/replicas.js";
import { QueueStatus } from "../parts/diagnosis.js";
import { NewButton } from "../parts/dialog.js";
import { queueLink } from "../parts/links.js";
import { List } from "../parts/list.js";
import { figureColumn, NODE_COLUMN, rateColumn, VHOST_COLUMN } from "../parts/table.js";

// A feature shows if its key is there, as an argument or from a policy.
const FEATURES = [
  ["message-ttl", "TTL"],
  ["dead-letter-exchange", "DLX"],
  ["max-length", t("Limited")],
  ["max-length-bytes", t("Limited")],
  ["max-priority", t("Priority")],
  ["delayed-retry-min", t("Retries")],
  ["message-deduplication", t("De-duplication")],
  ["message-groups", t("Ordered groups")],
  ["delivery-rate", t("Rate")],
  ["fair-by", t("Fair")],
  ["single-active-consumer", t("Single active consumer")],
];

export function QueueFeatures({ queue }) {
  const isOn = (key) =>
    (queue.arguments[`x-${key}`] ?? queue.effective_policy_definition[key] ?? false) !== false;
  return html`<${Features} titles=${[
    queue.type !== "classic" && queue.type,
    queue.exclusive ? t("Exclusive") : !queue.durable && t("Transient"),
    queue.auto_delete && t("Auto-delete"),
    ...FEATURES.map(([key, title]) => isOn(key) && title),
  ]} />`;
}

const naming = (queue) =>
  html`${queueLink(queue.vhost, queue.name)} <span class="minor"><${QueueFeatures} queue=${queue} /></span>`;

const COLUMNS = [
  { title: t("Name"), sort: "name", cell: naming },
  VHOST_COLUMN,
  { ...NODE_COLUMN, sort: "leader", cell: placeOf },
  { title: t("Status"), cell: (queue) => html`<${QueueStatus} queue=${queue} />` },
  figureColumn(t("Ready"), "messages_ready"),
  figureColumn(t("Unacked"), "messages_unacknowledged", { isMinor: true }),
  figureColumn(t("Delayed"), "messages_delayed", { isMinor: true }),
  figureColumn(t("Consumers"), "consumers", { isMinor: true }),
  rateColumn(t("In"), "publish"),
  rateColumn(t("Out"), "deliver_get"),
];

export function Queues() {
  const { attention, vhost } = useRoute().query;
  const mayDeclare = useHasRight("configure", vhost);
  const filters = html`<${Choices} label=${t("Show")} value=${Boolean(attention)}
    options=${[[false, t("All")], [true, t("Needs attention")]]}
    onChange=${(isOn) => setQuery({ attention: isOn, page: "" })} />`;
  const empty = attention
    ? html`<${Empty} icon="good" title=${t("No queue needs attention")} />`
    : html`<${Empty} icon="queues" title=${t("No queues yet")}>
        ${t("A queue holds messages until a consumer takes them. Create one here, or declare it from a client.")}<//>`;
  return html`
    <${Page} title=${t("Queues")} actions=${mayDeclare && html`<${NewButton} form=${NewQueue}>${t("New queue")}<//>`}>
      <${List} source=${(name) => within("queues", name)} query=${{ needs_attention: Boolean(attention) }}
        columns=${COLUMNS} filters=${filters} empty=${empty} />
    <//>`;
}
