// A column is {title, cell, sort, isFigure, isMinor}. On a narrow screen a minor one is folded
// into the first, where it shows if the table is sorted by it, or if `isNotable(row)`.
import { atLeast, count, rate } from "../lib/format.js";
import { t, visible } from "../lib/i18n.js";
import { toJson } from "../lib/json.js";
import { isNarrow } from "../lib/screen.js";
import { useStore } from "../lib/store.js";
import { classes, html, useRef } from "../lib/ui.js";
import { Button } from "./basics.js";
import { vhostLink } from "./links.js";
import { useRowFocus } from "./row-focus.js";

// The fields that identify a row while its figures and its position change.
const NAMING_FIELDS = [
  ...["vhost", "name", "user", "exchange", "cause"],
  ...["source", "destination_type", "destination", "properties_key"],
  ...["channel_details.name", "consumer_tag", "via"],
];

const follow = (row, field) => field.split(".").reduce((value, name) => value?.[name], row);

/** Gives each row a key. Rows whose names read alike, as bytes that are not UTF-8 do, are numbered. */
function keysOf(rows) {
  const seen = new Map();
  return rows.map((row) => {
    const key = toJson(NAMING_FIELDS.map((field) => follow(row, field)));
    seen.set(key, (seen.get(key) ?? 0) + 1);
    return `${key} ${seen.get(key)}`;
  });
}

export function figureColumn(title, field, { format = count, ...more } = {}) {
  const cell = (row) => {
    const value = follow(row, field);
    return html`<span class=${value ? "" : "faint"}>${format(value, row)}</span>`;
  };
  const isNotable = (row) => Boolean(follow(row, field));
  return { title, cell, sort: field, isFigure: true, isNotable, ...more };
}

/** A sum over a virtual host's queues, some of which may be down. */
export const sumColumn = (title, field, more) =>
  figureColumn(title, field, { format: (sum, row) => atLeast(sum, row.queues_unknown), ...more });

export const RATE = { isMinor: true, isNotable: (row) => row.messages !== null };

export const rateColumn = (title, name) =>
  figureColumn(title, `message_stats.${name}_details.rate`, {
    ...RATE,
    format: (value, row) => rate(row.messages === null ? null : value),
  });

export const VHOST_COLUMN = {
  title: t("Virtual host"),
  sort: "vhost",
  cell: (row) => vhostLink(row.vhost),
  isMinor: true,
  isVhost: true,
};

export const NODE_COLUMN = {
  title: t("Node"),
  sort: "node",
  cell: (row) => row.node,
  isMinor: true,
  isNode: true,
};

/** `actionsOf(row)` gives the title and the handler of each button. */
export const actionsColumn = (actionsOf) => ({
  title: html`<span class="unseen">${t("Actions")}</span>`,
  isActions: true,
  cell: (row) =>
    actionsOf(row)
      .filter(Boolean)
      .map(
        ([title, act]) => html`
      <${Button} tone="quiet small" onClick=${act}>${title}<//>`,
      ),
});

const classOf = (column) =>
  classes(column.isFigure && "figures", column.isMinor && "minor", column.isActions && "buttons");

function Heading({ column, order, onSort }) {
  if (!onSort || !column.sort) return html`<th class=${classOf(column)}>${column.title}</th>`;
  const isCurrent = order.sort === column.sort;
  const direction = order.isReversed ? "descending" : "ascending";
  // Numbers sort largest first, since those are the ones of interest.
  const sort = () => onSort(column.sort, isCurrent ? !order.isReversed : column.isFigure);
  return html`
    <th class=${classOf(column)} aria-sort=${isCurrent ? direction : undefined}>
      <button type="button" onClick=${sort}>${column.title}</button>
    </th>`;
}

/** Shows under a row's name the values whose columns a narrow screen hides. */
function Folded({ row, columns, sort }) {
  const hasVhost = columns.some((column) => column.isVhost) && row.vhost !== "/";
  const folded = columns.filter(
    (each) =>
      each.isMinor && !each.isVhost && ((sort && each.sort === sort) || each.isNotable?.(row)),
  );
  return html`
    ${hasVhost && html`<small class="name">${visible(row.vhost)}</small>`}
    <small class="folded">${folded.map((each) => html`<span>${each.title} ${each.cell(row)}</span> `)}</small>`;
}

export function Table({ columns, rows, order, onSort, isStale }) {
  const shown = columns.filter(Boolean);
  // With its buttons, a row is too wide for a narrow screen, and is stacked there.
  const isStacked = shown.at(-1).isActions;
  const isFolded = useStore(isNarrow) && !isStacked;
  const keys = keysOf(rows);
  const body = useRef();
  useRowFocus(body);
  const cell = (row, column, index) => html`
    <td class=${classOf(column)} data-title=${column.isActions ? undefined : column.title}>
      ${column.cell(row)}
      ${!index && isFolded && html`<${Folded} row=${row} columns=${shown} sort=${order?.sort} />`}
    </td>`;
  return html`
    <div class=${classes("table", isStacked && "stacked")} aria-busy=${Boolean(isStale)}>
      <table>
        <thead>
          <tr>
            ${shown.map((column) => html`<${Heading} ...${{ column, order, onSort }} />`)}
          </tr>
        </thead>
        <tbody ref=${body}>
          ${rows.map(
            (row, index) => html`
            <tr key=${keys[index]}>
              ${shown.map((column, at) => cell(row, column, at))}
            </tr>`,
          )}
        </tbody>
      </table>
    </div>`;
}
