// The buttons that act on one message, which its handle names.
import { ReplayMessages } from "../forms/replay.js";
import { MoveMatches, RemoveMatches } from "../forms/selection.js";
import { change } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { html } from "../lib/ui.js";
import { useHasRight } from "../lib/user.js";
import { Button } from "./basics.js";
import { askFirst, openDialog } from "./dialog.js";

const WAITING = ["ready", "delayed", "parked"];

function askToRelease(source, where) {
  async function release() {
    const { released } = await change("POST", `${source}/release`, { where });
    return released ? t("The message was released.") : [t("It is no longer delayed."), "warning"];
  }
  askFirst({
    title: t("Release this message now?"),
    text: t("It is delivered without waiting until it is due."),
    verb: t("Release"),
    isDangerous: false,
    onSubmit: release,
  });
}

/** `source` is the path of the queue or the delayed exchange `name`, which has the message. */
export function MessageActions({ vhost, source, name, message, state = message.state, children }) {
  const mayWrite = useHasRight("write", vhost);
  if (!message.handle) return children; // Its node runs release 0.1.
  const where = { handles: [message.handle] };
  const props = { vhost, source, name, where };
  const canLeave = WAITING.includes(state) && message.stream_offset === undefined;
  const canCopy = mayWrite && source.startsWith("queues/") && !message.left_at;
  const move = () => openDialog(MoveMatches, { ...props, onlyCopies: !canLeave });
  const replay = () => openDialog(ReplayMessages, { queue: { vhost, name }, where });
  return html`
    <div class="message-actions">
      ${mayWrite && message.left_at && html`<${Button} tone="small" onClick=${replay}>${t("Replay…")}<//>`}
      ${state === "delayed" && html`<${Button} tone="small" onClick=${() => askToRelease(source, where)}>${t("Release now…")}<//>`}
      ${canCopy && html`<${Button} tone="small" onClick=${move}>${canLeave ? t("Move message…") : t("Copy message…")}<//>`}
      ${canLeave && html`<${Button} tone="danger small" onClick=${() => openDialog(RemoveMatches, props)}>${t("Remove message…")}<//>`}
      ${children}
    </div>`;
}
