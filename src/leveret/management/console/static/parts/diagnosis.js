// What the broker says is wrong with a queue.
import { findingText, t, visible } from "../lib/i18n.js";
import { html } from "../lib/ui.js";
import { Badge, Notice } from "./basics.js";

const TITLES = {
  stopped: t("Stopped"),
  home_down: t("Down"),
  disk_replaced: t("Down"),
  no_leader: t("No leader"),
  etcd_restored: t("No leader"),
  minority: t("Too few replicas"),
  unprotected: t("Unprotected"),
  depends_on_zone: t("Shared zone"),
  shared_zone: t("Shared zone"),
  catching_up: t("Catching up"),
  moving: t("Moving"),
  moving_awaits_acks: t("Moving"),
  misspelt_argument: t("Misspelt argument"),
  dead_letter_exchange_missing: t("Exchange missing"),
  dead_letter_exchange_unbound: t("No dead-letter route"),
  dead_letter_unroutable: t("No dead-letter route"),
  dead_letter_returns: t("No dead-letter route"),
  message_loops: t("Message loops"),
  dead_letter_loops: t("Message loops"),
  dead_letters_held: t("Dead letters held"),
  parked: t("Parked messages"),
  parking_filling: t("Filling up"),
  full_dropping: t("Full"),
  full_refusing: t("Full"),
  vhost_full: t("Full"),
  paused: t("Paused"),
  rate_limited: t("At its rate"),
  no_consumer: t("No consumer"),
  prefetch_full: t("Prefetch full"),
  no_link_credit: t("No link credit"),
  consumer_hung: t("Consumer hangs"),
  consumer_not_acknowledging: t("Not acknowledging"),
  held_without_consumer: t("Held without a consumer"),
  reader_stalled: t("Reader stalled"),
  offset_discarded: t("Unread messages discarded"),
  no_retention: t("No retention"),
  consumer_not_reading: t("Consumer not reading"),
  groups_blocked: t("Group blocked"),
  unmatched: t("No filter matches"),
  groups_busy: t("Busy"),
  consumers_busy: t("Busy"),
  not_acknowledging: t("Awaiting acks"),
  waiting_to_expire: t("Waiting to expire"),
  only_delayed: t("Nothing due"),
  policy_key_overridden: t("Policy has no effect"),
  policy_key_overruled: t("Policy has no effect"),
  policy_key_incomplete: t("Policy has no effect"),
  policy_key_for_quorum_queues: t("Policy has no effect"),
  policy_key_for_exchanges: t("Policy has no effect"),
  policy_key_for_mirrors: t("Policy has no effect"),
  policy_key_for_other_type: t("Policy has no effect"),
  policy_key_unsupported: t("Policy has no effect"),
  policy_key_ignored: t("Policy has no effect"),
  policy_shadowed: t("Policy has no effect"),
  policy_outranked: t("Policy has no effect"),
  policy_for_exchanges: t("Policy has no effect"),
  policy_for_other_queues: t("Policy has no effect"),
};

/** A note on a policy lasts, and says nothing of how the queue is doing now. */
const isPolicyNote = ({ code, severity }) => severity === "info" && code.startsWith("policy_");

/** A finding's sentence, with stray spaces marked in the names that it quotes. */
export const sentenceOf = (finding) => findingText(finding).replace(/(?<=\s')[^']*(?=')/g, visible);

export function QueueStatus({ queue }) {
  const finding = queue.diagnosis.find((found) => !isPolicyNote(found));
  if (finding) {
    return html`<${Badge} tone=${finding.severity} title=${sentenceOf(finding)}>
      ${TITLES[finding.code] ?? finding.code}<//>`;
  }
  if (queue.state !== "running") return html`<${Badge} tone="error">${queue.state}<//>`;
  const { publish_details: incoming, deliver_get_details: outgoing } = queue.message_stats;
  const isFlowing = incoming.rate > 0 || outgoing.rate > 0;
  return html`<${Badge} tone=${isFlowing && "good"}>${isFlowing ? t("Flowing") : t("Idle")}<//>`;
}

/** Other informational findings come and go with the load, so they must not shift the layout. */
export function Remark({ findings }) {
  const remark = findings.find((found) => found.severity === "info" && !isPolicyNote(found));
  return remark && html`<span>${sentenceOf(remark)}</span>`;
}

const keyOf = ({ code, parameters: { argument, policy, key, connection, consumer_tag: tag } }) =>
  [code, argument, policy, key, connection, tag].join(" ");

export const Findings = ({ findings, actionOf }) =>
  findings
    .filter((found) => found.severity !== "info" || isPolicyNote(found))
    .map(
      (finding) => html`
    <${Notice} key=${keyOf(finding)} tone=${finding.severity} action=${actionOf(finding)}>
      <span class="name">${sentenceOf(finding)}</span>
    <//>`,
    );
