import { NewBinding, unbind } from "../forms/binding.js";
import { within } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { useRoute } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { useHasRight } from "../lib/user.js";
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

const columnsOf = ({ hasSource, hasDestination }) => [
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
  actionsColumn((row) => [row.source && row.may_unbind && [t("Unbind…"), () => unbind(row)]]),
];

export const BindingList = ({ hasSource, hasDestination, query, ...rest }) => html`
  <${List} columns=${columnsOf({ hasSource, hasDestination })} query=${{ ...query, rights: true }} ...${rest} />`;

export function Bindings() {
  const { vhost } = useRoute().query;
  const mayBind = [useHasRight("read", vhost), useHasRight("write", vhost)].every(Boolean);
  return html`
    <${Page} title=${t("Bindings")}
      actions=${mayBind && html`<${NewButton} form=${NewBinding}>${t("New binding")}<//>`}>
      <${BindingList} source=${(name) => within("bindings", name)} query=${{ explicit: true }} hasSource hasDestination
        empty=${html`<${Empty} icon="bindings" title=${t("No bindings")}>
          ${t("A binding tells an exchange where to route. The default exchange reaches every queue by its name, without one.")}<//>`} />
    <//>`;
}
