import { t } from "../lib/i18n.js";
import { html } from "../lib/ui.js";
import { Badge, Empty, Features, Page } from "../parts/basics.js";
import { List } from "../parts/list.js";
import { figureColumn } from "../parts/table.js";

const naming = (plugin) =>
  html`<b class="name">${plugin.name}</b><small>${plugin.package} ${plugin.version}</small>`;

const additions = (plugin) =>
  html`<${Features} titles=${[
    ...plugin.protocols.map((name) => t("Protocol {name}", { name })),
    ...Object.keys(plugin.exchange_types).map((name) => t("Exchange type {name}", { name })),
    plugin.routes.length && t("{count} HTTP {count|route|routes}", { count: plugin.routes.length }),
    plugin.authenticators && t("Authentication"),
    plugin.services && t("Background service"),
  ]} />`;

const status = (plugin) =>
  plugin.services_failed
    ? html`<${Badge} tone="error">${t("Service failed")}<//>`
    : html`<${Badge} tone="good">${t("Loaded")}<//>`;

const COLUMNS = [
  { title: t("Name"), sort: "name", cell: naming },
  { title: t("Adds"), cell: additions, isMinor: true },
  { title: t("Status"), cell: status },
  figureColumn(t("Faults"), "faults"),
];

export const Plugins = () => html`
  <${Page} title=${t("Plugins")} summary=${t("The broker's settings say which plugins are loaded.")}>
    <${List} source="plugins" columns=${COLUMNS}
      empty=${html`<${Empty} icon="plugins" title=${t("No plugin is loaded")} />`} />
  <//>`;
