// A queue's history: how far back it reaches, and the ways to search and replay it.
import { ReplayMessages } from "../forms/replay.js";
import { queuePath } from "../lib/api.js";
import { bytes, count, duration, moment } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Button, Card, Facts, Loaded, Notice, Tiles } from "../parts/basics.js";
import { openDialog } from "../parts/dialog.js";
import { OUTCOMES } from "../parts/message.js";

const ALL_OUTCOMES = OUTCOMES.map(([name]) => name).join();

export const keepsHistory = (queue) =>
  queue.type !== "stream" &&
  ("x-history" in queue.arguments || "history" in queue.effective_policy_definition);

export function History({ queue, may }) {
  const answer = useApi(`${queuePath(queue)}/history`);
  const search = (state) => href(["find"], { vhost: queue.vhost, queue: queue.name, state });
  const links = OUTCOMES.map(([name, title], index) => html`${index > 0 && " · "}<a href=${search(name)}>${title}</a>`);
  const actions = html`
    <a class="button small" href=${search(ALL_OUTCOMES)}>${t("Search the history")}</a>
    ${may.move && html`<${Button} tone="small" onClick=${() => openDialog(ReplayMessages, { queue })}>${t("Replay…")}<//>`}`;
  return html`
    <${Loaded} answer=${answer}>${(history) => html`
      ${
        !history.recording &&
        html`<${Notice} tone="warning">${t("Messages that leave now are not kept. The disk may be nearly full.")}<//>`
      }
      <${Tiles} tiles=${[
        [t("Messages"), count(history.messages)],
        [t("Size"), bytes(history.bytes)],
      ]} />
      <${Card} title=${t("Messages that have left")} actions=${actions}>
        <${Facts} facts=${[
          history.oldest_at && [t("Reaches back to"), moment(history.oldest_at)],
          [t("Kept for"), duration(history.duration_ms)],
          [t("Maximum size"), bytes(history.bytes_max)],
          [t("How they left"), links],
        ]} />
      <//>`}
    <//>`;
}
