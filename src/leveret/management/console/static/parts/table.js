// A column is {title, cell, sort, isFigure, isMinor}. A minor one is hidden on a narrow screen.
import { count, rate } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { classes, html } from "../lib/ui.js";
import { Button } from "./basics.js";
import { vhostLink } from "./links.js";

const follow = (row, field) => field.split(".").reduce((value, name) => value?.[name], row);

export function figureColumn(title, field, { format = count, ...more } = {}) {
  const cell = (row) => {
    const value = follow(row, field);
    return html`<span class=${value ? "" : "faint"}>${format(value)}</span>`;
  };
  return { title, cell, sort: field, isFigure: true, ...more };
}

export const rateColumn = (title, name) =>
  figureColumn(title, `message_stats.${name}_details.rate`, { format: rate, isMinor: true });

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
  // Of figures, the largest are the ones looked for.
  const sort = () => onSort(column.sort, isCurrent ? !order.isReversed : column.isFigure);
  return html`
    <th class=${classOf(column)} aria-sort=${isCurrent ? direction : undefined}>
      <button type="button" onClick=${sort}>${column.title}</button>
    </th>`;
}

export function Table({ columns, rows, keyOf = (_, index) => index, order, onSort, isStale }) {
  const shown = columns.filter(Boolean);
  const hasVhost = shown.some((column) => column.isVhost);
  const cell = (row, column, index) => html`
    <td class=${classOf(column)} data-title=${column.isActions ? undefined : column.title}>
      ${column.cell(row)}
      ${!index && hasVhost && row.vhost !== "/" && html`<small class="narrow name">${row.vhost}</small>`}
    </td>`;
  // With its buttons, a row is too wide for a narrow screen, and is stacked there.
  return html`
    <div class=${classes("table", shown.at(-1).isActions && "stacked")} aria-busy=${Boolean(isStale)}>
      <table>
        <thead>
          <tr>
            ${shown.map((column) => html`<${Heading} ...${{ column, order, onSort }} />`)}
          </tr>
        </thead>
        <tbody>
          ${rows.map(
            (row, index) => html`
            <tr key=${keyOf(row, index)}>
              ${shown.map((column, at) => cell(row, column, at))}
            </tr>`,
          )}
        </tbody>
      </table>
    </div>`;
}
