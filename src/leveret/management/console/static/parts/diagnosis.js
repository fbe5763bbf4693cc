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
  catching_up: t("Catching up"),
  misspelt_argument: t("Misspelt argument"),
  dead_letter_exchange_missing: t("Exchange missing"),
  dead_letters_held: t("Dead letters held"),
  parked: t("Parked messages"),
  parking_filling: t("Filling up"),
  full_dropping: t("Full"),
  full_refusing: t("Full"),
  no_consumer: t("No consumer"),
  prefetch_full: t("Prefetch full"),
  consumer_not_acknowledging: t("Not acknowledging"),
  held_without_consumer: t("Held without a consumer"),
  consumer_not_reading: t("Consumer not reading"),
  groups_blocked: t("Group blocked"),
  groups_busy: t("Busy"),
  consumers_busy: t("Busy"),
  not_acknowledging: t("Awaiting acks"),
  waiting_to_expire: t("Waiting to expire"),
  only_delayed: t("Nothing due"),
};

/** A finding's sentence, with stray spaces marked in the names that it quotes. */
export const sentenceOf = (finding) => findingText(finding).replace(/(?<=\s')[^']*(?=')/g, visible);

export function QueueStatus({ queue }) {
  const finding = queue.diagnosis[0];
  if (finding) {
    return html`<${Badge} tone=${finding.severity} title=${sentenceOf(finding)}>
      ${TITLES[finding.code] ?? finding.code}<//>`;
  }
  if (queue.state !== "running") return html`<${Badge} tone="error">${queue.state}<//>`;
  const { publish_details: incoming, deliver_get_details: outgoing } = queue.message_stats;
  const isFlowing = incoming.rate > 0 || outgoing.rate > 0;
  return html`<${Badge} tone=${isFlowing && "good"}>${isFlowing ? t("Flowing") : t("Idle")}<//>`;
}

/** Informational findings come and go with the load, so they must not shift the layout. */
export function Remark({ findings }) {
  const remark = findings.find(({ severity }) => severity === "info");
  return remark && html`<span>${sentenceOf(remark)}</span>`;
}

export const Findings = ({ findings, actionOf }) =>
  findings
    .filter(({ severity }) => severity !== "info")
    .map(
      (finding) => html`
    <${Notice} key=${finding.code + (finding.parameters.argument ?? "")} tone=${finding.severity} action=${actionOf(finding)}>
      <span class="name">${sentenceOf(finding)}</span>
    <//>`,
    );
