import { NewBinding } from "../forms/binding.js";
import { DeleteExchange, NewExchange } from "../forms/exchange.js";
import { Publish } from "../forms/publish.js";
import { exchangePath, within } from "../lib/api.js";
import { count, exchangeLabel, yesOrNo } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { EXCHANGE_TYPES, exchangeArguments } from "../lib/known-arguments.js";
import { useApi } from "../lib/polling.js";
import { href, useRoute } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { useHasRight, useRights } from "../lib/user.js";
import {
  Badge,
  Button,
  Card,
  Empty,
  Facts,
  Features,
  Loaded,
  Page,
  Tabs,
} from "../parts/basics.js";
import { Chart, line, useSamples } from "../parts/chart.js";
import { NewButton, openDialog } from "../parts/dialog.js";
import { Icon } from "../parts/icon.js";
import { exchangeLink, policyLink, vhostLink } from "../parts/links.js";
import { List } from "../parts/list.js";
import { DelayedMessages } from "../parts/message-list.js";
import { NoPermission, NotReadable, OutOfReach } from "../parts/obstacles.js";
import { rateColumn, VHOST_COLUMN } from "../parts/table.js";
import { Values } from "../parts/values.js";
import { WhoDeleted } from "./audit.js";
import { BindingList } from "./bindings.js";

const features = (exchange) =>
  html`<${Features} titles=${[
    !exchange.durable && t("Transient"),
    exchange.auto_delete && t("Auto-delete"),
    exchange.internal && t("Internal"),
    "alternate-exchange" in exchange.arguments && t("Alternate exchange"),
    exchange.messages_delayed > 0 && t("{count} delayed", { count: exchange.messages_delayed }),
    exchange.messages_delayed === null && t("Delayed messages out of reach"),
  ]} />`;

const COLUMNS = [
  { title: t("Name"), sort: "name", cell: ({ vhost, name }) => exchangeLink(vhost, name) },
  VHOST_COLUMN,
  { title: t("Type"), sort: "type", cell: ({ type }) => type },
  { title: t("Features"), cell: features, isMinor: true },
  rateColumn(t("In"), "publish_in"),
  rateColumn(t("Out"), "publish_out"),
];

export function Exchanges() {
  const mayDeclare = useHasRight("configure", useRoute().query.vhost);
  return html`
    <${Page} title=${t("Exchanges")}
      actions=${mayDeclare && html`<${NewButton} form=${NewExchange}>${t("New exchange")}<//>`}>
      <${List} source=${(vhost) => within("exchanges", vhost)} columns=${COLUMNS}
        empty=${html`<${Empty} icon="exchanges" title=${t("No exchanges")} />`} />
    <//>`;
}

function Summary({ exchange, rights }) {
  const { vhost, name, message_stats: stats } = exchange;
  const mayBind = useHasRight("write", vhost) && rights.read;
  const source = exchangePath(exchange);
  const lines = [
    line(stats, "publish_in", t("In"), "blue"),
    line(stats, "publish_out", t("Out"), "green"),
  ];
  const routing = name
    ? EXCHANGE_TYPES.get(exchange.type)
    : t("Routes to the queue that the routing key names.");
  return html`
    <div class="columns">
      <${Chart} isRate title=${t("Message rates")} lines=${lines} />
      <${Card} title=${t("Settings")}>
        <${Facts} facts=${[
          [t("Virtual host"), vhostLink(vhost)],
          [t("Type"), html`${exchange.type}<small>${routing}</small>`],
          [t("Durable"), yesOrNo(exchange.durable)],
          [t("Auto-delete"), yesOrNo(exchange.auto_delete)],
          [t("Internal"), yesOrNo(exchange.internal)],
          [t("Policy"), policyLink(vhost, exchange.policy)],
        ]} />
        <${Values} title=${t("Arguments")} table=${exchange.arguments} known=${exchangeArguments(exchange.type)} />
      <//>
    </div>
    ${
      name &&
      html`
      <${BindingList} title=${t("Bindings from this exchange")} source="${source}/bindings/source" hasDestination
        empty=${html`<${Empty} icon="bindings" title=${t("No bindings")}>${t("Until it has one, it routes nothing.")}<//>`}
        actions=${
          mayBind &&
          html`<${NewButton} tone="small" form=${NewBinding} vhost=${vhost} source=${name}>
          ${t("New binding")}<//>`
        } />
      <${BindingList} title=${t("Bindings to this exchange")} source="${source}/bindings/destination" prefix="to_" hasSource
        empty=${html`<p class="faint">${t("No other exchange routes to this one.")}</p>`} />`
    }`;
}

function Delayed({ exchange, rights }) {
  if (!rights.read) return html`<${NotReadable} />`;
  if (exchange.messages_delayed === null) return html`<${OutOfReach} />`;
  return html`<${DelayedMessages} holder=${exchange} source=${exchangePath(exchange)} />`;
}

export function Exchange({ vhost, name, tab }) {
  const again = `${tab} ${useRoute().query.offset}`;
  const answer = useApi(exchangePath({ vhost, name }), useSamples("msg_rates"), { again });
  const rights = useRights(vhost, name);
  const exchange = rights && answer.data;
  const publish = () => openDialog(Publish, { vhost, exchange: exchange.name });
  const actions =
    exchange &&
    html`
    ${rights.write && !exchange.internal && html`<${Button} icon="send" onClick=${publish}>${t("Publish…")}<//>`}
    <a class="button" href=${href(["map"], { vhost, exchange: name })}><${Icon} name="map" />${t("Map")}</a>
    ${
      rights.configure &&
      !name.startsWith("amq.") &&
      html`
      <${Button} tone="danger" onClick=${() => openDialog(DeleteExchange, { exchange })}>${t("Delete…")}<//>`
    }`;
  return html`
    <${Page} title=${exchangeLabel(exchange?.name ?? name)} actions=${actions}
      parent=${[href(["exchanges"], { vhost }), t("Exchanges in “{vhost}”", { vhost })]}
      summary=${exchange && html`<${Badge}>${exchange.type}<//>${features(exchange)}`}>
      <${WhoDeleted} ...${{ answer, vhost, name }} />
      <${Loaded} answer=${{ ...answer, data: exchange }}>${() => html`
        <${NoPermission} vhost=${vhost} />
        ${
          rights.read &&
          exchange.type === "x-delayed-message" &&
          html`
          <${Tabs} base=${["exchanges", vhost, name]} current=${tab}
            tabs=${[
              ["", t("Overview")],
              ["delayed", t("Delayed"), count(exchange.messages_delayed)],
            ]} />`
        }
        <${tab === "delayed" ? Delayed : Summary} exchange=${exchange} rights=${rights} />`}
      <//>
    <//>`;
}
