// The audit log: who changed or destroyed what. Its filters are in the address.
import { count, moment } from "../lib/format.js";
import { t, visible } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { href, setQuery, useRoute } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { usePlaces, useUser } from "../lib/user.js";
import { Button, Card, Empty, Loaded, Notice, Page } from "../parts/basics.js";
import { Select } from "../parts/fields.js";
import { Icon } from "../parts/icon.js";
import { LazyInput } from "../parts/list.js";
import { Table } from "../parts/table.js";
import { Pairs } from "../parts/values.js";

const PAGE_SIZE = 50;
const EVERY_MS = 5000;
const FILTERS = ["search", "action", "since", "vhost", "name", "user", "node", "before"];
const EXACT_FILTERS = [
  ["name", t("Name")],
  ["user", t("User")],
  ["vhost", t("Virtual host")],
];
const ACTIONS = [
  ["", t("All actions")],
  ["queue.deleted", t("Deleted queues")],
  ["queue.purged", t("Purged queues")],
  ["queue", t("Queues")],
  ["messages", t("Messages")],
  ["exchange", t("Exchanges")],
  ["binding", t("Bindings")],
  ["vhost", t("Virtual hosts")],
  ["user", t("Users")],
  ["user.authentication.failure", t("Failed logins")],
  ["permission", t("Permissions")],
  ["policy", t("Policies")],
  ["parameter", t("Parameters")],
  ["node", t("Nodes")],
];
const PERIODS = [
  ["", t("Any time")],
  ["1h", t("The last hour")],
  ["1d", t("The last day")],
  ["7d", t("The last week")],
];

const filter = (changes) => setQuery({ ...changes, before: "" });
const line = (text) => text && html`<small class="name">${visible(text)}</small>`;

const COLUMNS = [
  {
    title: t("Action"),
    cell: ({ action, timestamp }) => html`<b>${action}</b><small>${moment(timestamp)}</small>`,
  },
  {
    title: t("Name"),
    cell: ({ name, vhost }) =>
      html`<span class="name">${visible(name)}</span>${line(vhost !== name && vhost)}`,
  },
  {
    title: t("By"),
    cell: ({ user, via, address, client }) => html`
      <span class="name" title=${client}>${user ? visible(user) : via === "broker" && t("The broker")}</span>
      ${line(via !== "broker" && `${via} ${address}`.trim())}
      ${line(via !== "HTTP" && client)}`,
  },
  {
    title: t("Messages"),
    isFigure: true,
    isMinor: true,
    isNotable: ({ messages }) => messages > 0,
    cell: ({ messages }) => messages !== null && count(messages),
  },
  {
    title: t("Details"),
    isMinor: true,
    isNotable: ({ reason }) => Boolean(reason),
    cell: ({ reason, details }) => {
      const notable = Object.entries(details).filter(([, value]) => value && value !== -1);
      return html`${line(reason)}
        ${notable.length > 0 && html`<${Pairs} table=${Object.fromEntries(notable)} />`}`;
    },
  },
];
const NODE_COLUMN = { title: t("Node"), isMinor: true, cell: ({ node }) => node };

/** A menu that also offers a value that only the address has. */
function Menu({ label, name, value = "", options }) {
  const all = options.some(([each]) => each === value) ? options : [...options, [value, value]];
  return html`<${Select} aria-label=${label} value=${value} options=${all}
    onChange=${(chosen) => filter({ [name]: chosen })} />`;
}

function Filters({ query, nodes }) {
  return html`
    <div class="toolbar">
      <label class="search">
        <${Icon} name="search" />
        <${LazyInput} type="search" aria-label=${t("Search")} placeholder=${t("Search")}
          value=${query.search} onSettle=${(search) => filter({ search })} />
      </label>
      <${Menu} label=${t("Action")} name="action" value=${query.action} options=${ACTIONS} />
      <${Menu} label=${t("Time")} name="since" value=${query.since} options=${PERIODS} />
      ${
        nodes.length > 1 &&
        html`<${Menu} label=${t("Node")} name="node" value=${query.node}
          options=${[["", t("All nodes")], ...nodes.map((node) => [node, node])]} />`
      }
      ${EXACT_FILTERS.map(
        ([name, label]) => html`
        <${LazyInput} class="narrow" aria-label=${label} placeholder=${label} value=${query[name]}
          onSettle=${(text) => filter({ [name]: text })} />`,
      )}
    </div>`;
}

export function Audit() {
  const state = useRoute().query;
  const query = Object.fromEntries(FILTERS.map((name) => [name, state[name]]));
  const answer = useApi("audit", { ...query, limit: PAGE_SIZE }, { every: EVERY_MS });
  const { nodes } = usePlaces();
  const columns = [...COLUMNS, nodes.length > 1 && NODE_COLUMN];
  const content = ({ items, next }) => html`
    ${
      items.length
        ? html`<${Table} columns=${columns} rows=${items} isStale=${answer.isStale} />`
        : html`<${Empty} icon="search" title=${t("No entry matches")} />`
    }
    ${
      (next || query.before) &&
      html`
      <footer class="pager">
        ${query.before && html`<${Button} tone="quiet" onClick=${() => filter({})}>${t("Newest")}<//>`}
        ${next && html`<${Button} tone="quiet" onClick=${() => setQuery({ before: next })}>${t("Older")}<//>`}
      </footer>`
    }`;
  return html`
    <${Page} title=${t("Audit log")} summary=${t("Who changed or destroyed what, the newest first.")}>
      ${
        answer.data?.complete === false &&
        html`<${Notice} tone="warning">
          ${t("Entries may be missing.")} ${answer.data.gaps.map(line)}<//>`
      }
      <${Card} isFlush>
        <${Filters} query=${query} nodes=${nodes} />
        <${Loaded} answer=${answer}>${content}<//>
      <//>
    <//>`;
}

/** On the page of something that is not found, shows an administrator the way to its history. */
export function WhoDeleted({ answer, vhost, name }) {
  const { administers } = useUser();
  if (!administers || answer.error?.status !== 404) return null;
  return html`<${Notice}>
    <a href=${href(["audit"], { vhost, name })}>${t("See who deleted it in the audit log")}</a><//>`;
}
