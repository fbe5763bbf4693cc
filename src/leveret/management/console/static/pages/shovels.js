import { deleteShovel, NewShovel, restartShovel } from "../forms/shovel.js";
import { within } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { html } from "../lib/ui.js";
import { useUser } from "../lib/user.js";
import { Badge, Empty, Page } from "../parts/basics.js";
import { NewButton } from "../parts/dialog.js";
import { byName, List } from "../parts/list.js";
import { actionsColumn, figureColumn, NODE_COLUMN, VHOST_COLUMN } from "../parts/table.js";

const STATES = {
  running: ["good", t("Running")],
  starting: ["info", t("Starting")],
  retrying: ["warning", t("Retrying")],
  blocked: ["warning", t("Blocked")],
  terminated: ["error", t("Stopped")],
};

function stateOf({ state, reason, blocked_status: flow }) {
  if (state === "starting" && reason) return "retrying";
  return state === "running" && flow === "blocked" ? flow : state;
}

function status(shovel) {
  const [tone, title] = STATES[stateOf(shovel)] ?? ["", shovel.state];
  return html`<${Badge} tone=${tone}>${title}<//><small class="name">${shovel.reason}</small>`;
}

const withoutLogin = (uri) => String(uri).replace(/\/\/.*@/s, "//").split("?")[0];

/** Of a shovel's status, or of its parameter, which is all that a policymaker may see. */
const end = (side) => (shovel) => {
  const read = (key) => shovel[`${side}_${key}`] ?? shovel.value?.[`${side}-${key}`] ?? "";
  return html`
    <span class="name">${read("queue") || read("exchange")}</span>${" "}
    ${!read("queue") && read("exchange") && html`<${Badge} tone="outline">${t("Exchange")}<//>`}
    <small class="name">${[read("uri")].flat().map(withoutLogin).join(", ")}</small>`;
};

export function Shovels() {
  const { monitors, makesPolicies } = useUser();
  const columns = [
    { title: t("Name"), sort: "name", cell: (shovel) => html`<b class="name">${shovel.name}</b>` },
    VHOST_COLUMN,
    NODE_COLUMN,
    { title: t("Source"), cell: end("src"), isMinor: monitors },
    { title: t("Destination"), cell: end("dest"), isMinor: monitors },
    monitors && { title: t("Status"), sort: "state", cell: status },
    monitors && figureColumn(t("Moved"), "forwarded"),
    makesPolicies &&
      actionsColumn((shovel) => [
        [t("Restart…"), () => restartShovel(shovel)],
        [t("Delete…"), () => deleteShovel(shovel)],
      ]),
  ];
  return html`
    <${Page} title=${t("Shovels")}
      actions=${makesPolicies && html`<${NewButton} form=${NewShovel}>${t("New shovel")}<//>`}>
      <${List} source=${(vhost) => within(monitors ? "shovels" : "parameters/shovel", vhost)}
        columns=${columns} keyOf=${byName}
        absent=${html`<${Empty} icon="plugins" title=${t("The shovel plugin is not loaded")} />`}
        empty=${html`<${Empty} icon="shovels" title=${t("No shovels")}>
          ${t("A shovel moves messages from one broker to another without losing any, such as out of a live RabbitMQ.")}<//>`} />
    <//>`;
}
