import { path } from "../lib/api.js";
import { count } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Card, Empty, Facts, Features, Loaded, Page, Tiles } from "../parts/basics.js";
import { RatesChart, useSamples } from "../parts/chart.js";
import { channelLink, connectionLink, userLink, vhostLink } from "../parts/links.js";
import { List } from "../parts/list.js";
import { figureColumn, NODE_COLUMN, rateColumn, VHOST_COLUMN } from "../parts/table.js";
import { ConsumerTable, prefetchText } from "./consumers.js";

const mode = (channel) =>
  html`<${Features} titles=${[channel.confirm && t("Confirms"), channel.transactional && t("Transactions")]} />`;

const COLUMNS = [
  { title: t("Channel"), sort: "name", cell: channelLink },
  VHOST_COLUMN,
  NODE_COLUMN,
  { title: t("User"), sort: "user", cell: (channel) => userLink(channel.user), isMinor: true },
  { title: t("Mode"), cell: mode, isMinor: true },
  figureColumn(t("Consumers"), "consumer_count", { isMinor: true }),
  figureColumn(t("Unacked"), "messages_unacknowledged"),
  figureColumn(t("Prefetch"), "prefetch_count", { format: prefetchText, isMinor: true }),
  rateColumn(t("Publish"), "publish"),
  rateColumn(t("Deliver"), "deliver_get"),
];

export const ChannelList = ({ source, title }) => html`
  <${List} title=${title} source=${source} columns=${COLUMNS} showsAllHosts
    empty=${html`<${Empty} icon="channels" title=${t("No open channels")} />`} />`;

export const Channels = () => html`
  <${Page} title=${t("Channels")}>
    <${ChannelList} source=${(vhost) => (vhost ? path`vhosts/${vhost}/channels` : "channels")} />
  <//>`;

export function Channel({ name }) {
  const answer = useApi(path`channels/${name}`, useSamples("msg_rates"));
  return html`
    <${Page} title=${name} parent=${[href(["channels"]), t("Channels")]} summary=${answer.data && mode(answer.data)}>
      <${Loaded} answer=${answer}>${(channel) => html`
        <${Tiles} tiles=${[
          [t("Unacknowledged"), count(channel.messages_unacknowledged)],
          [t("Unconfirmed"), count(channel.messages_unconfirmed)],
          [t("Uncommitted"), count(channel.messages_uncommitted + channel.acks_uncommitted)],
          [t("Consumers"), count(channel.consumer_count)],
        ]} />
        <div class="columns">
          <${RatesChart} stats=${channel.message_stats} />
          <${Card} title=${t("Details")}>
            <${Facts} facts=${[
              [
                t("Connection"),
                connectionLink({ ...channel.connection_details, user: channel.user }),
              ],
              [t("Virtual host"), vhostLink(channel.vhost)],
              [t("User"), userLink(channel.user)],
              [t("Prefetch of each consumer"), prefetchText(channel.prefetch_count)],
              [t("Prefetch of the channel"), prefetchText(channel.global_prefetch_count)],
            ]} />
          <//>
        </div>
        <${ConsumerTable} title=${t("Consumers")} consumers=${channel.consumer_details} />`}
      <//>
    <//>`;
}
