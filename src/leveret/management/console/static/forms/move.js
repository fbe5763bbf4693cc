// Moving messages to another queue, or sending dead letters back.
import { ApiError, change, get, isInDoubt, path, queuePath, revision } from "../lib/api.js";
import { newId } from "../lib/bytes.js";
import { useDraft } from "../lib/form.js";
import { t } from "../lib/i18n.js";
import { dryRun, requireHarmless } from "../lib/impact.js";
import { toJson } from "../lib/json.js";
import { noteText } from "../lib/notes.js";
import { useApi } from "../lib/polling.js";
import { fieldError, refusalText } from "../lib/refusals.js";
import { useRequest } from "../lib/request.js";
import { useNamed } from "../lib/stored.js";
import { html, useState } from "../lib/ui.js";
import { Loaded, Notice } from "../parts/basics.js";
import { Dialog } from "../parts/dialog.js";
import { NameField, TextField } from "../parts/fields.js";
import { Lines, Notes } from "../parts/impact.js";

const POLL_MS = 1000;
const FAILURES_MAX = 10;

const isNotDurable = ({ code }) => code === "destination_not_durable";

/** Polls a move whose answer was lost, until it has ended. */
async function outcomeOf(target) {
  for (let failures = 0; failures < FAILURES_MAX; ) {
    try {
      const move = await get(target);
      if (move.done) return move;
    } catch (failure) {
      if (failure.status === 404) {
        throw new Error(
          t(
            "The broker knows nothing of this move: it never arrived, or the broker has restarted since. Check both queues before you move again.",
          ),
        );
      }
      failures += 1;
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
  throw new ApiError(
    0,
    {},
    t("No answer came, so it is not known whether the messages were moved."),
  );
}

/** Returns the success message of a move, or throws if it met a problem or moved nothing. */
export function report({ moved, copied, skipped, problem, problem_code: code, blocked }, warning) {
  const text = [
    copied === undefined
      ? t("Moved {moved} {moved|message|messages}.", { moved })
      : t("Copied {copied} {copied|message|messages}.", { copied }),
    problem && refusalText({ code, reason: problem }),
    ...blocked.map((name) => t("“{name}” could not take its messages, so they stayed.", { name })),
    skipped > 0 && t("{skipped} {skipped|was|were} passed over, and stayed.", { skipped }),
    warning && noteText(warning),
  ]
    .filter(Boolean)
    .join(" ");
  if (problem || blocked.length || !moved) throw new Error(text);
  return [text, skipped || warning ? "warning" : "good"];
}

const ORIGIN_STATES = {
  ok: (values) => t("{messages} died in “{name}”.", values),
  missing: (values) => t("{messages} died in “{name}”, which no longer exists.", values),
  cycles: (values) => t("{messages} died in “{name}”, and would only come back here.", values),
};

function Origins({ source }) {
  const { data } = useApi(`${source}/dead-letters`, {}, { every: 0 });
  const lines = data?.origins.map((origin) => ORIGIN_STATES[origin.state](origin)) ?? [];
  if (data?.complete === false) {
    lines.push(t("Only the first {count} were looked at.", { count: data.examined }));
  }
  return lines.length > 0 && html`<div><${Lines} lines=${lines} /></div>`;
}

function Risks({ name, count, notes }) {
  const isSafe = notes?.every(
    ({ code, severity }) => severity !== "warning" && code !== "transient_messages",
  );
  return html`
    <${Notice}>
      ${
        count === null
          ? t("How many messages “{name}” holds is unknown.", { name })
          : t("This moves up to {count} {count|message|messages} out of “{name}”.", { count, name })
      }
      ${isSafe && ` ${t("None is lost, even in a crash.")}`}
    <//>
    <${Notes} notes=${notes ?? []} />`;
}

export function MoveMessages({ queue, sendsBack }) {
  const source = queuePath(queue);
  const queues = path`queues/${queue.vhost}`;
  const initial = { destination: "", origin: "", count: "" };
  const [form, field, draft] = useDraft([sendsBack ? "send back" : "move", source], initial);
  const counts = useApi(source, { columns: "messages_ready" });
  const upTo = (ready) => ready && Math.min(ready, Number(form.count) || Infinity);
  const route = { destination: sendsBack ? null : form.destination, origin: form.origin || null };
  const destination = useNamed(queues, route.destination);
  const askRisks = (signal) => dryRun("POST", `${source}/move`, { body: route, signal });
  const risks = useRequest((sendsBack || destination) && toJson(route), askRisks);
  const [unanswered, setUnanswered] = useState(); // The ID of a move whose end is not known.

  async function follow(id) {
    setUnanswered(id);
    try {
      const outcome = await outcomeOf(source + path`/moves/${id}`);
      setUnanswered();
      return outcome;
    } catch (failure) {
      if (failure.status !== 0) setUnanswered();
      throw failure;
    } finally {
      revision.set(revision.value + 1);
    }
  }
  async function move() {
    if (unanswered) return report(await follow(unanswered));
    if (route.destination === queue.name) {
      throw fieldError("destination", t("The messages are in this queue already."));
    }
    const impact = risks.data ?? (await askRisks());
    if (!risks.data) {
      risks.put(impact);
      // A destination that is not durable loses nothing yet, so that warning can follow the move.
      requireHarmless(impact, isNotDurable);
    }
    const id = newId();
    const body = { ...route, id, count: upTo(counts.data.messages_ready) };
    const outcome = await change("POST", `${source}/move`, body).catch((failure) => {
      if (isInDoubt(failure)) return follow(id);
      throw failure;
    });
    return report(outcome, impact.notes.find(isNotDurable));
  }

  const verb = sendsBack ? t("Send back") : t("Move");
  return html`
    <${Dialog} title=${sendsBack ? t("Send dead letters back") : t("Move messages")} draft=${draft}
      verb=${unanswered ? t("Ask again") : verb} onSubmit=${move}
      isReady=${Boolean(unanswered || counts.data?.messages_ready)}>
      ${
        sendsBack
          ? html`<${NameField} source=${queues} label=${t("Only those that died in")} ...${field("origin")}
            placeholder=${t("Any queue")} help=${t("Each goes back to the queue that it last died in.")} />
            <${Origins} source=${source} />`
          : html`<${NameField} required source=${queues} kind="queue" label=${t("To the queue")} ...${field("destination")}
            warning=${destination === null && t("There is no queue “{name}”.", { name: form.destination })} />`
      }
      <${TextField} type="number" min="1" label=${t("How many")} placeholder=${t("All")} ...${field("count")}
        help=${t("They are taken from the head of the queue.")} />
      ${
        unanswered
          ? html`<${Notice} tone="warning">${t("The answer to this move was lost. The broker is asked how it ended, and nothing is moved twice.")}<//>`
          : html`<${Loaded} answer=${counts}>${(now) => html`
            <${Risks} name=${queue.name} count=${upTo(now.messages_ready)} notes=${risks.data?.notes} />`}<//>`
      }
    <//>`;
}
