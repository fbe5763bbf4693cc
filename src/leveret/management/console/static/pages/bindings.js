import { NewBinding, unbind } from "../forms/binding.js";
import { within } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { html } from "../lib/ui.js";
import { Badge, Empty, Page } from "../parts/basics.js";
import { NewButton } from "../parts/dialog.js";
import { exchangeLink, queueLink } from "../parts/links.js";
import { List } from "../parts/list.js";
import { actionsColumn, VHOST_COLUMN } from "../parts/table.js";
import { code, Pairs } from "../parts/values.js";

const destinationOf = ({ vhost, destination, destination_type: kind }) =>
  kind === "queue"
    ? queueLink(vhost, destination)
    : html`${exchangeLink(vhost, destination)} <${Badge} tone="outline">${t("Exchange")}<//>`;

export const bindingColumns = ({ hasSource, hasDestination }) => [
  hasSource && {
    title: t("Source"),
    sort: "source",
    cell: (row) => exchangeLink(row.vhost, row.source),
  },
  hasDestination && { title: t("Destination"), sort: "destination", cell: destinationOf },
  hasSource && hasDestination && VHOST_COLUMN,
  { title: t("Binding key"), sort: "routing_key", cell: (row) => code(row.routing_key) },
  {
    title: t("Arguments"),
    cell: (row) => html`<${Pairs} table=${row.arguments} />`,
    isMinor: true,
  },
  actionsColumn((row) => [row.source && [t("Unbind…"), () => unbind(row)]]),
];

export const Bindings = () => html`
  <${Page} title=${t("Bindings")} actions=${html`<${NewButton} form=${NewBinding}>${t("New binding")}<//>`}>
    <${List} source=${(vhost) => within("bindings", vhost)} query=${{ explicit: true }}
      columns=${bindingColumns({ hasSource: true, hasDestination: true })}
      empty=${html`<${Empty} icon="bindings" title=${t("No bindings")}>
        ${t("A binding tells an exchange where to route. The default exchange reaches every queue by its name, without one.")}<//>`} />
  <//>`;
