import { NewBinding } from "../forms/binding.js";
import { MoveMessages } from "../forms/move.js";
import { Publish } from "../forms/publish.js";
import { DeleteQueue, PauseQueue, PurgeQueue, ResumeQueue } from "../forms/queue.js";
import { CancelQueueMove, ConvertQueue, isRelocatable, MoveQueue } from "../forms/relocation.js";
import { TruncateStream } from "../forms/stream.js";
import { queuePath } from "../lib/api.js";
import { bytes, count, moment, yesOrNo } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { policyKeys, QUEUE_ARGUMENTS } from "../lib/known-arguments.js";
import { useApi } from "../lib/polling.js";
import { href, useRoute } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { useHasRight, usePlaces, useRights, useUser } from "../lib/user.js";
import { Button, Card, Empty, Facts, Loaded, Page, Tabs, Tiles } from "../parts/basics.js";
import { LengthsChart, RatesChart, useSamples } from "../parts/chart.js";
import { Replicas } from "../parts/replicas.js";
import { Findings, QueueStatus, Remark } from "../parts/diagnosis.js";
import { NewButton, openDialog } from "../parts/dialog.js";
import { Icon } from "../parts/icon.js";
import { connectionLink, policyLink, vhostLink } from "../parts/links.js";
import { DelayedMessages, ReadyMessages } from "../parts/message-list.js";
import { NoPermission, NotReadable, OutOfReach } from "../parts/obstacles.js";
import { SendBack } from "../parts/send-back.js";
import { Tenants } from "../parts/tenants.js";
import { Values } from "../parts/values.js";
import { WhoDeleted } from "./audit.js";
import { BindingList } from "./bindings.js";
import { ConsumerTable, OtherHolders } from "./consumers.js";
import { DiscardCounts } from "./discards.js";
import { History, keepsHistory } from "./history.js";
import { QueueFeatures } from "./queues.js";
import { Publishers, Readers, StreamMessages } from "./stream.js";

const CONSUMER_FINDINGS = [
  "prefetch_full",
  "no_link_credit",
  "consumer_hung",
  "reader_stalled",
  "offset_discarded",
  "consumer_not_reading",
  "consumer_not_acknowledging",
  "groups_blocked",
  "unmatched",
];

const isKnown = (queue) => queue.messages_ready !== null;
const isStream = (queue) => queue.type === "stream";
const holdersOf = ({ vhost, name }) => href(["queues", vhost, name, "consumers"]);

/** What the user may do with the queue, once known. An exclusive one takes only publishes. */
function useAllowed(vhost, name, queue) {
  const own = useRights(vhost, name);
  const byName = useRights(vhost, "amq.default");
  const readsAny = useHasRight("read", vhost);
  if (!queue || !own || !byName) return undefined;
  const isShared = !queue.exclusive;
  return {
    publish: byName.write,
    read: isShared && own.read,
    write: own.write,
    move: isShared && own.read && byName.write && !isStream(queue),
    bind: isShared && own.write && readsAny,
    pause: own.configure,
    delete: isShared && own.configure,
  };
}

const byPriority = (queue) =>
  Object.entries(queue.messages_by_priority)
    .reverse()
    .map(([priority, ready]) => `${priority}: ${count(ready)}`)
    .join(" · ");

function Relocation({ queue }) {
  const isClustered = usePlaces().nodes.length > 1;
  if (!useUser().administers || !isRelocatable(queue)) return null;
  const button = (form, text) =>
    html`<${Button} tone="small" onClick=${() => openDialog(form, { queue })}>${text}<//>`;
  const move = queue.moving_to
    ? button(CancelQueueMove, t("Cancel the move…"))
    : button(MoveQueue, t("Change node…"));
  return html`${isClustered && move}${!queue.auto_delete && button(ConvertQueue, t("Convert to quorum…"))}`;
}

function queueTiles(queue) {
  const unacked = count(queue.messages_unacknowledged);
  return [
    [t("Ready"), count(queue.messages_ready)],
    [t("Unacknowledged"), html`<a href=${holdersOf(queue)}>${unacked}</a>`],
    [t("Delayed"), count(queue.messages_delayed)],
    queue.groups_held > 0 && [t("Behind their group"), count(queue.messages_behind_groups)],
    [t("Consumers"), count(queue.consumers)],
  ];
}

const streamTiles = (queue) => [
  [t("Messages"), count(queue.messages_ready)],
  queue.messages_ready > 0 && [t("First offset"), count(queue.first_offset)],
  queue.messages_ready > 0 && [t("Last offset"), count(queue.committed_offset)],
  [t("Readers"), html`<a href=${holdersOf(queue)}>${count(queue.consumers)}</a>`],
];

function Summary({ queue }) {
  const owner = queue.owner_pid_details;
  const tiles = isStream(queue) ? streamTiles(queue) : queueTiles(queue);
  return html`
    <${Tiles} tiles=${[...tiles, [t("Size"), bytes(queue.message_bytes)]]} />
    ${
      isKnown(queue) &&
      html`
      <div class="columns">
        <${RatesChart} stats=${queue.message_stats} />
        <${LengthsChart} totals=${queue} />
      </div>`
    }
    ${queue.tenants && html`<${Tenants} tenants=${queue.tenants} />`}
    <div class="columns">
      <${Card} title=${t("Settings")} actions=${html`<${Relocation} queue=${queue} />`}>
        <${Facts} facts=${[
          [t("Virtual host"), vhostLink(queue.vhost)],
          queue.members.length > 1
            ? [t("Replicas"), html`<${Replicas} queue=${queue} />`]
            : [t("Node"), queue.node],
          [t("Type"), queue.type],
          [t("Durable"), yesOrNo(queue.durable)],
          [t("Auto-delete"), yesOrNo(queue.auto_delete)],
          [t("Exclusive to"), owner.name && connectionLink(owner)],
          [t("Policy"), policyLink(queue.vhost, queue.policy)],
          [t("Operator policy"), policyLink(queue.vhost, queue.operator_policy, true)],
          queue.delivery_rate > 0 && [t("Deliveries a second"), String(queue.delivery_rate)],
          queue.delivery_limit >= 0 && [t("Delivery limit"), count(queue.delivery_limit)],
          queue.messages_active_priorities > 1 && [t("Ready by priority"), byPriority(queue)],
          isStream(queue)
            ? [t("Segment files"), queue.segments]
            : [t("Messages in memory"), bytes(queue.memory)],
          queue.last_timestamp > 0 && [t("Last written"), moment(queue.last_timestamp)],
          queue.groups_held > 0 && [t("Groups in progress"), count(queue.groups_held)],
          queue.deduplication_keys > 0 && [t("Remembered keys"), count(queue.deduplication_keys)],
        ]} />
        <${Values} title=${t("Arguments")} table=${queue.arguments} known=${QUEUE_ARGUMENTS} />
        <${Values} title=${t("From policies")} table=${queue.effective_policy_definition} known=${policyKeys()} />
      <//>
      ${isKnown(queue) && html`<${Card} title=${t("Discards")}><${DiscardCounts} byCause=${queue.discards} /><//>`}
    </div>`;
}

function Tab({ queue, tab, may }) {
  const source = queuePath(queue);
  const isOfferedAbove = queue.diagnosis.some(({ code }) => code === "parked");
  const showsMessages = ["messages", "delayed", "history"].includes(tab);
  if (showsMessages && !may.read) return html`<${NotReadable} isExclusive=${queue.exclusive} />`;
  if ((showsMessages || tab === "consumers") && !isKnown(queue)) return html`<${OutOfReach} />`;
  const OfStream = { messages: StreamMessages, consumers: Readers, publishers: Publishers }[tab];
  if (isStream(queue) && OfStream) return html`<${OfStream} queue=${queue} may=${may} />`;
  switch (tab) {
    case "messages":
      return html`<${ReadyMessages} queue=${queue} source=${source} maySendBack=${may.move && !isOfferedAbove} />`;
    case "delayed":
      return html`<${DelayedMessages} holder=${queue} source=${source} />`;
    case "history":
      return html`<${History} queue=${queue} may=${may} />`;
    case "consumers":
      return html`<${OtherHolders} queue=${queue} /><${ConsumerTable} consumers=${queue.consumer_details} />`;
    case "bindings":
      return html`<${BindingList} title=${t("Bindings to this queue")} source="${source}/bindings" hasSource
        empty=${html`<${Empty} title=${t("No bindings")} />`}
        actions=${
          may.bind &&
          html`<${NewButton} tone="small" form=${NewBinding} vhost=${queue.vhost}
            destination=${queue.name}>${t("New binding")}<//>`
        } />`;
    default:
      return html`<${Summary} queue=${queue} />`;
  }
}

function Actions({ queue, may }) {
  const { vhost, name } = queue;
  const open = (form) => () => openDialog(form, { queue });
  const publish = () => openDialog(Publish, { vhost, queue: name });
  return html`
    ${may.publish && html`<${Button} icon="send" onClick=${publish}>${t("Publish…")}<//>`}
    ${may.move && html`<${Button} onClick=${open(MoveMessages)}>${t("Move…")}<//>`}
    ${may.pause && !queue.paused && html`<${Button} onClick=${open(PauseQueue)}>${t("Pause…")}<//>`}
    <a class="button" href=${href(["map"], { vhost, queue: name })}><${Icon} name="map" />${t("Map")}</a>
    ${may.read && isStream(queue) && html`<${Button} tone="danger" onClick=${open(TruncateStream)}>${t("Truncate…")}<//>`}
    ${may.read && html`<${Button} tone="danger" onClick=${open(PurgeQueue)}>${t("Purge…")}<//>`}
    ${may.delete && html`<${Button} tone="danger" onClick=${open(DeleteQueue)}>${t("Delete…")}<//>`}`;
}

export function Queue({ vhost, name, tab }) {
  // Read the counts again with each page of messages, so that the two agree.
  const again = `${tab} ${useRoute().query.offset}`;
  const answer = useApi(queuePath({ vhost, name }), useSamples("msg_rates", "lengths"), { again });
  const queue = answer.data;
  const may = useAllowed(vhost, name, queue);
  function actionOf({ code, parameters: { policy } }) {
    if (policy) return policyLink(vhost, policy, policy === queue.operator_policy);
    if (code === "paused") {
      const resume = () => openDialog(ResumeQueue, { queue });
      return may.pause && html`<${Button} tone="small" onClick=${resume}>${t("Resume…")}<//>`;
    }
    if (code === "parked") return may.move && html`<${SendBack} queue=${queue} again=${tab} />`;
    const text =
      code === "held_without_consumer"
        ? t("See who holds them")
        : CONSUMER_FINDINGS.includes(code) && t("See its consumers");
    return text && tab !== "consumers" && html`<a href=${holdersOf(queue)}>${text}</a>`;
  }
  return html`
    <${Page} title=${name} parent=${[href(["queues"], { vhost }), t("Queues in “{vhost}”", { vhost })]}
      actions=${may && html`<${Actions} queue=${queue} may=${may} />`}
      summary=${
        queue &&
        html`<${QueueStatus} queue=${queue} /><${QueueFeatures} queue=${queue} />
        <${Remark} findings=${queue.diagnosis} />`
      }>
      <${WhoDeleted} ...${{ answer, vhost, name }} />
      <${Loaded} answer=${{ ...answer, data: may }}>${() => html`
        <${NoPermission} vhost=${vhost} />
        <${Findings} findings=${queue.diagnosis} actionOf=${actionOf} />
        <${Tabs} base=${["queues", vhost, name]} current=${tab} tabs=${[
          ["", t("Overview")],
          may.read && ["messages", t("Messages"), count(queue.messages_ready)],
          may.read && !isStream(queue) && ["delayed", t("Delayed"), count(queue.messages_delayed)],
          may.read && keepsHistory(queue) && ["history", t("History")],
          ["consumers", isStream(queue) ? t("Readers") : t("Consumers"), count(queue.consumers)],
          isStream(queue) && ["publishers", t("Publishers")],
          ["bindings", t("Bindings")],
        ]} />
        <${Tab} queue=${queue} tab=${tab} may=${may} />`}
      <//>
    <//>`;
}
