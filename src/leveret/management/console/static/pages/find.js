// Finds messages in all queues of a virtual host. The keys of the search are in the address.
import { ReplayMessages } from "../forms/replay.js";
import { MoveMatches, RemoveMatches } from "../forms/selection.js";
import { exchangePath, get, path, queuePath, revision, send } from "../lib/api.js";
import { bytesOf, saveFile } from "../lib/bytes.js";
import { t } from "../lib/i18n.js";
import { toJson } from "../lib/json.js";
import { go, href, useRoute } from "../lib/router.js";
import { useSearch } from "../lib/search.js";
import { html, useState } from "../lib/ui.js";
import { useHasRight, useVhostNames, usualVhost } from "../lib/user.js";
import { Button, Card, Empty, Notice, Page } from "../parts/basics.js";
import { openDialog } from "../parts/dialog.js";
import { NameField, SelectField, TextField } from "../parts/fields.js";
import { Lines } from "../parts/impact.js";
import { Message, STATES } from "../parts/message.js";
import { MessageActions } from "../parts/message-actions.js";
import { DOWNLOAD_BYTES_MAX, SHOWN_BYTES } from "../parts/message-list.js";
import { announce } from "../parts/toast.js";

const PAGE_SIZE = 50;
// A bare text is tried as each of these in turn.
const GUESSED_KEYS = ["message_id", "correlation_id", "routing_key", "body"];
const TEXT_FIELDS = [
  ["message_id", t("Message ID")],
  ["correlation_id", t("Correlation ID")],
  ["routing_key", t("Routing key")],
  ["header", t("Header"), "tenant=acme"],
  ["body", t("Body contains")],
  ["since", t("Since"), "15m"],
  ["until", t("Until"), "2027-01-31T09:00Z"],
  ["filter", t("SQL filter"), "amount > 100"],
];
const FIELDS = ["queue", "state", ...TEXT_FIELDS.map(([name]) => name)];

const given = (fields) =>
  Object.fromEntries(FIELDS.filter((name) => fields[name]).map((name) => [name, fields[name]]));

/** Returns the API's keys for the fields of the form. */
function keysOf({ header, ...others }) {
  const [, name, value] = header?.match(/^(.+?)=(.+)$/s) ?? [];
  // The broker refuses `header`, so that a mistake here cannot widen a search.
  return { ...others, ...(name ? { [`header.${name}`]: value } : header && { header }) };
}

/** Returns the fields to try for an address. A text of the search box may be NAME=VALUE. */
function attemptsFor(query) {
  const fields = given(query);
  if (!query.q) return Object.keys(fields).length || query.all ? [fields] : [];
  const names = /^.+=.+$/s.test(query.q) ? ["header", ...GUESSED_KEYS] : GUESSED_KEYS;
  return names.map((name) => ({ ...fields, [name]: query.q }));
}

function Form({ vhost, vhosts, fields }) {
  const [form, setForm] = useState({ ...fields, vhost });
  const field = (name) => ({
    name,
    value: form[name] ?? "",
    onChange: (value) => setForm((now) => ({ ...now, [name]: value })),
  });
  function submit(event) {
    event.preventDefault();
    const all = Object.keys(given(form)).length ? "" : "true";
    go(href(["find"], { vhost: form.vhost, ...given(form), all }));
    revision.set(revision.value + 1);
  }
  return html`
    <${Card}>
      <form class="find-form" onSubmit=${submit}>
        ${TEXT_FIELDS.map(
          ([name, label, example]) => html`
          <${TextField} label=${label} placeholder=${example} ...${field(name)} />`,
        )}
        <${SelectField} label=${t("State")} options=${[["", t("Any")], ...STATES]} ...${field("state")} />
        <${NameField} source=${path`queues/${form.vhost}`} label=${t("Queue")}
          placeholder=${t("Any queue")} ...${field("queue")} />
        <${SelectField} label=${t("Virtual host")} options=${vhosts} ...${field("vhost")} />
        <${Button} type="submit" icon="search" tone="filled">${t("Find")}<//>
      </form>
    <//>`;
}

function Progress({ progress, cancel }) {
  return html`
    <div class="toolbar" role="status">
      <progress max=${progress?.total || 1} value=${progress?.total ? progress.scanned : undefined} />
      <p>${progress ? t("Searched {scanned} of {total} messages, and found {matched}.", progress) : t("Searching…")}</p>
      <${Button} onClick=${cancel}>${t("Stop")}<//>
    </div>`;
}

function Match({ vhost, match, position, startsOpen }) {
  const name = match.queue ?? match.held_by;
  const source = name && (match.queue === null ? exchangePath : queuePath)({ vhost, name });
  async function fetchWhole() {
    if (match.payload_bytes > DOWNLOAD_BYTES_MAX) {
      throw new Error(t("A body over 32 MiB can only be consumed, not downloaded."));
    }
    const query = { queue: match.queue, handle: match.handle, truncate: DOWNLOAD_BYTES_MAX };
    const [whole] = (await get(path`find/${vhost}`, query)).matches;
    if (!whole) throw new Error(t("The message is no longer in that place. Refresh the list."));
    return bytesOf(whole);
  }
  const action = source && html`<${MessageActions} ...${{ vhost, source, name }} message=${match} />`;
  return html`<${Message} ...${{ vhost, position, startsOpen, action, fetchWhole }} message=${match} />`;
}

/** The buttons that act on all matches, of every page. */
function BulkActions({ vhost, keys, matches }) {
  const { queue: name, ...where } = keys;
  const mayWrite = useHasRight("write", vhost);
  const [isExporting, setExporting] = useState(false);
  async function save() {
    setExporting(true);
    try {
      const response = await send("GET", path`find/${vhost}/export`, { query: keys });
      saveFile("messages.jsonl", await response.blob());
      announce(t("To publish them again, run: leveret publish --json < messages.jsonl"), "info");
    } catch (failure) {
      announce(failure.message, "error");
    }
    setExporting(false);
  }
  const mayReplay = name && mayWrite && matches.some((match) => match.left_at);
  const replay = () => openDialog(ReplayMessages, { queue: { vhost, name }, where });
  const haveAllLeft = matches.every((match) => match.left_at);
  const isSelection = Boolean(name) && Object.keys(where).length > 0 && !haveAllLeft;
  const onlyCopies = matches[0].stream_offset !== undefined;
  const props = isSelection && { vhost, name, where, source: queuePath({ vhost, name }), onlyCopies };
  return html`
    ${mayReplay && html`<${Button} onClick=${replay}>${t("Replay all…")}<//>`}
    ${isSelection && mayWrite && html`<${Button} onClick=${() => openDialog(MoveMatches, props)}>${onlyCopies ? t("Copy all…") : t("Move all…")}<//>`}
    ${isSelection && !onlyCopies && html`<${Button} tone="danger" onClick=${() => openDialog(RemoveMatches, props)}>${t("Remove all…")}<//>`}
    <${Button} aria-busy=${isExporting} onClick=${save}>${t("Export")}<//>`;
}

function Results({ vhost, fields, keys, data: { matches, next, scanned, gaps }, skipped }) {
  const turn = (changes) => go(href(["find"], { vhost, ...fields, all: "true", ...changes }));
  const last = skipped + matches.length;
  return html`
    ${
      gaps.length > 0 &&
      html`<${Notice} tone="warning">${t("Messages may be missing.")}<${Lines} lines=${gaps} /><//>`
    }
    ${
      matches.length
        ? html`
        <div class="toolbar">
          <p>${next ? t("Matches {first}–{last}. There are more.", { first: skipped + 1, last }) : t("{count} {count|match|matches}.", { count: last })}</p>
          <${BulkActions} vhost=${vhost} keys=${keys} matches=${matches} />
        </div>
        ${matches.map(
          (match, index) => html`
          <${Match} key=${toJson([index, match.handle])} vhost=${vhost} match=${match}
            position=${skipped + index + 1} startsOpen=${matches.length === 1} />`,
        )}`
        : html`<${Empty} icon="search" title=${t("No message matches")}>
          ${t("{count} {count|message was|messages were} searched in “{vhost}”. One that has left its queue is found only if the queue keeps a history.", { count: scanned, vhost })}<//>`
    }
    ${
      (next || skipped > 0) &&
      html`
      <footer class="pager">
        ${skipped > 0 && html`<${Button} tone="quiet" onClick=${() => turn({})}>${t("First page")}<//>`}
        ${next && html`<${Button} tone="quiet" onClick=${() => turn({ after: next, skipped: last })}>${t("Next page")}<//>`}
      </footer>`
    }`;
}

export function Find() {
  const { query } = useRoute();
  const vhosts = useVhostNames({ right: "read" }) ?? [];
  const vhost = query.vhost || usualVhost(vhosts);
  const attempts = attemptsFor(query);
  const options = { limit: PAGE_SIZE, after: query.after, truncate: SHOWN_BYTES, typed: true };
  const { data, error, keys, progress, cancel } = useSearch(vhost, attempts.map(keysOf), options);
  const matching = data?.matches.length > 0 && attempts.find((each) => toJson(keysOf(each)) === toJson(keys));
  const fields = matching || attempts.find((each) => !query.q || each.message_id) || {};
  const skipped = Number(query.skipped) || 0;
  return html`
    <${Page} title=${t("Find messages")}
      summary=${t("Searches every queue that you may read, to any depth, and disturbs nothing.")}>
      ${vhost && html`<${Form} key=${toJson([vhost, fields])} ...${{ vhost, vhosts, fields }} />`}
      ${error && html`<${Notice} tone="error"><span class="name">${error.message}</span><//>`}
      ${
        (cancel || data) &&
        html`<${Card} isFlush>
          ${cancel && html`<${Progress} progress=${progress} cancel=${cancel} />`}
          ${data && html`<${Results} ...${{ vhost, fields, keys, data, skipped }} />`}
        <//>`
      }
    <//>`;
}
