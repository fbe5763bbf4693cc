import { NewBinding } from "../forms/binding.js";
import { Publish } from "../forms/publish.js";
import { DeleteQueue, MoveMessages, PurgeQueue } from "../forms/queue.js";
import { queuePath } from "../lib/api.js";
import { bytes, count, yesOrNo } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { policyKeys, QUEUE_ARGUMENTS } from "../lib/known-arguments.js";
import { useApi } from "../lib/polling.js";
import { href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Button, Card, Empty, Facts, Loaded, Page, Tabs, Tiles } from "../parts/basics.js";
import { LengthsChart, RatesChart, useSamples } from "../parts/chart.js";
import { Copies } from "../parts/copies.js";
import { Findings, QueueStatus, Remark } from "../parts/diagnosis.js";
import { NewButton, openDialog } from "../parts/dialog.js";
import { Icon } from "../parts/icon.js";
import { connectionLink, policyLink, vhostLink } from "../parts/links.js";
import { List } from "../parts/list.js";
import { DelayedMessages, ReadyMessages } from "../parts/message-list.js";
import { Values } from "../parts/values.js";
import { bindingColumns } from "./bindings.js";
import { ConsumerTable } from "./consumers.js";
import { DiscardCounts } from "./discards.js";
import { QueueFeatures } from "./queues.js";

const CONSUMER_FINDINGS = ["prefetch_full", "consumer_not_reading", "groups_blocked"];

const SendBack = ({ queue }) => html`
  <${Button} icon="back" tone="filled" onClick=${() => openDialog(MoveMessages, { queue, sendsBack: true })}>
    ${t("Send back…")}<//>`;

function Summary({ queue }) {
  const owner = queue.owner_pid_details.name;
  return html`
    <${Tiles} tiles=${[
      [t("Ready"), count(queue.messages_ready)],
      [t("Unacknowledged"), count(queue.messages_unacknowledged)],
      [t("Delayed"), count(queue.messages_delayed)],
      queue.groups_held > 0 && [t("Behind their group"), count(queue.messages_behind_groups)],
      [t("Consumers"), count(queue.consumers)],
      [t("Size"), bytes(queue.message_bytes)],
    ]} />
    <div class="columns">
      <${RatesChart} stats=${queue.message_stats} />
      <${LengthsChart} totals=${queue} />
    </div>
    <div class="columns">
      <${Card} title=${t("Settings")}>
        <${Facts} facts=${[
          [t("Virtual host"), vhostLink(queue.vhost)],
          queue.members.length > 1
            ? [t("Copies"), html`<${Copies} queue=${queue} />`]
            : [t("Node"), queue.node],
          [t("Type"), queue.type],
          [t("Durable"), yesOrNo(queue.durable)],
          [t("Auto-delete"), yesOrNo(queue.auto_delete)],
          [t("Exclusive to"), owner && connectionLink(owner)],
          [t("Policy"), policyLink(queue.vhost, queue.policy)],
          [t("Operator policy"), policyLink(queue.vhost, queue.operator_policy, true)],
          [t("Messages in memory"), bytes(queue.memory)],
          queue.groups_held > 0 && [t("Groups in progress"), count(queue.groups_held)],
          queue.deduplication_keys > 0 && [t("Remembered keys"), count(queue.deduplication_keys)],
        ]} />
        <${Values} title=${t("Arguments")} table=${queue.arguments} known=${QUEUE_ARGUMENTS} />
        <${Values} title=${t("From policies")} table=${queue.effective_policy_definition} known=${policyKeys()} />
      <//>
      <${Card} title=${t("Discards")}><${DiscardCounts} byCause=${queue.discards} /><//>
    </div>`;
}

function Tab({ queue, tab }) {
  const source = queuePath(queue);
  const isOfferedAbove = queue.diagnosis.some(({ code }) => code === "parked");
  switch (tab) {
    case "messages":
      return html`<${ReadyMessages} queue=${queue} source=${source}
        sendBack=${!isOfferedAbove && html`<${SendBack} queue=${queue} />`} />`;
    case "delayed":
      return html`<${DelayedMessages} holder=${queue} source=${source} />`;
    case "consumers":
      return html`<${ConsumerTable} consumers=${queue.consumer_details} />`;
    case "bindings":
      return html`<${List} title=${t("Bindings to this queue")} source="${source}/bindings"
        columns=${bindingColumns({ hasSource: true })} empty=${html`<${Empty} title=${t("No bindings")} />`}
        actions=${html`<${NewButton} tone="small" form=${NewBinding} vhost=${queue.vhost}
          destination=${queue.name}>${t("New binding")}<//>`} />`;
    default:
      return html`<${Summary} queue=${queue} />`;
  }
}

export function Queue({ vhost, name, tab }) {
  const answer = useApi(queuePath({ vhost, name }), useSamples("msg_rates", "lengths"));
  const queue = answer.data;
  const base = ["queues", vhost, name];
  const open = (form) => () => openDialog(form, { queue });
  const actions =
    queue &&
    html`
    <${Button} icon="send" onClick=${() => openDialog(Publish, { vhost, queue: name })}>${t("Publish…")}<//>
    <${Button} onClick=${open(MoveMessages)}>${t("Move…")}<//>
    <a class="button" href=${href(["map"], { vhost, queue: name })}><${Icon} name="map" />${t("Map")}</a>
    <${Button} tone="danger" onClick=${open(PurgeQueue)}>${t("Purge…")}<//>
    <${Button} tone="danger" onClick=${open(DeleteQueue)}>${t("Delete…")}<//>`;
  function actionOf({ code }) {
    if (code === "parked") return html`<${SendBack} queue=${queue} />`;
    const isAboutConsumers = CONSUMER_FINDINGS.includes(code) && tab !== "consumers";
    return (
      isAboutConsumers &&
      html`<a href=${href([...base, "consumers"])}>${t("See its consumers")}</a>`
    );
  }
  return html`
    <${Page} title=${name} parent=${[href(["queues"], { vhost }), t("Queues in “{vhost}”", { vhost })]} actions=${actions}
      summary=${
        queue &&
        html`<${QueueStatus} queue=${queue} /><${QueueFeatures} queue=${queue} />
        <${Remark} findings=${queue.diagnosis} />`
      }>
      <${Loaded} answer=${answer}>${() => html`
        <${Findings} findings=${queue.diagnosis} actionOf=${actionOf} />
        <${Tabs} base=${base} current=${tab} tabs=${[
          ["", t("Overview")],
          ["messages", t("Messages"), count(queue.messages_ready)],
          ["delayed", t("Delayed"), count(queue.messages_delayed)],
          ["consumers", t("Consumers"), count(queue.consumers)],
          ["bindings", t("Bindings")],
        ]} />
        <${Tab} queue=${queue} tab=${tab} />`}
      <//>
    <//>`;
}
