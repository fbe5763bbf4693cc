import { atLeast, bytes, count, roughDuration } from "../lib/format.js";
import { t, visible } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { href } from "../lib/router.js";
import { classes, html, useRef } from "../lib/ui.js";
import { useUser } from "../lib/user.js";
import { Badge, Badges, Card, Empty, Facts, Loaded, Notice, Page, Tiles } from "../parts/basics.js";
import { LengthsChart, RatesChart, useSamples } from "../parts/chart.js";
import { sentenceOf } from "../parts/diagnosis.js";
import { Icon } from "../parts/icon.js";
import { queueLink } from "../parts/links.js";
import { useRowFocus } from "../parts/row-focus.js";
import { DiscardCounts } from "./discards.js";

const ATTENTION_MAX = 6;
const COLUMNS = [
  "product_version",
  "node",
  "object_totals",
  "listeners",
  "queue_totals",
  ...["publish", "deliver_get", "ack", "redeliver"].map((name) => `message_stats.${name}_details`),
].join();

const longestQueues = (sort) => href(["queues"], { sort, reverse: true });

function Entries({ children }) {
  const list = useRef();
  useRowFocus(list);
  return html`<ul class="attention" ref=${list}>${children}</ul>`;
}

function Attention() {
  const answer = useApi("queues", {
    needs_attention: true,
    columns: "name,vhost,diagnosis",
    page: 1,
    page_size: ATTENTION_MAX,
    sort: "messages",
    sort_reverse: true,
  });
  const total = answer.data?.filtered_count;
  const more =
    total > ATTENTION_MAX &&
    html`<a href=${href(["queues"], { attention: true })}>${t("See all {total}", { total })}</a>`;
  const entry = ({ vhost, name, diagnosis: [finding] }) =>
    finding &&
    html`
    <li key="${vhost}/${name}" class=${finding.severity}>
      <${Icon} name=${finding.severity} />
      <div>
        ${queueLink(vhost, name)}${vhost !== "/" && html` <span class="faint name">${visible(vhost)}</span>`}
        <small class="name">${sentenceOf(finding)}</small>
      </div>
    </li>`;
  return html`
    <${Card} title=${t("Needs attention")} actions=${more}>
      <${Loaded} answer=${answer}>${({ items }) =>
        items.length
          ? html`<${Entries}>${items.map(entry)}<//>`
          : html`<${Empty} icon="good" title=${t("No queue needs attention")} />`}
      <//>
    <//>`;
}

const Gauge = ({ label, text, share, isAlarmed }) => html`
  <div class=${classes("gauge", isAlarmed ? "error" : share > 0.8 && "warning")}>
    <span>${label} ${isAlarmed && html`<${Badge} tone="error">${t("Alarm")}<//>`}</span>
    <span class="faint">${text}</span>
    <div aria-hidden="true"><i style=${{ width: `${Math.min(share || 0, 1) * 100}%` }} /></div>
  </div>`;

function EtcdMember({ node }) {
  const roles = {
    leader: t("Leads"),
    follower: t("Follows"),
    learner: t("Catching up"),
    down: t("Down"),
  };
  const tone = { learner: "warning", down: "error" }[node.etcd_role];
  return html`<${Badge} tone=${tone}>${roles[node.etcd_role]}<//> ${node.etcd_version}`;
}

function Node({ node, listeners }) {
  const inCluster = node.cluster_address
    ? [
        [t("Queues"), count(node.queues)],
        [t("Cluster address"), node.cluster_address],
        node.zone && [t("Zone"), node.zone],
        node.etcd_role && [t("Member of etcd"), html`<${EtcdMember} node=${node} />`],
        node.partitions.length > 0 && [t("Cannot reach"), node.partitions.join(", ")],
      ]
    : [];
  if (!node.running) {
    return html`<${Facts} facts=${[[t("Status"), html`<${Badge} tone="error">${t("Down")}<//>`], ...inCluster]} />`;
  }
  const usage = (used, most) => t("{used} of {most}", { used, most });
  const [free, least] = [node.disk_free, node.disk_free_limit].map(Number);
  const protocols = listeners
    .filter((listener) => listener.node === node.name)
    .map((each) => html`<${Badge} title=${each.ip_address}>${each.protocol} :${each.port}<//>`);
  return html`
    ${node.paused && html`<${Notice} tone="error">${node.paused}<//>`}
    ${node.being_drained && html`<${Badge} tone="warning">${t("Drained")}<//>`}
    <${Gauge} label=${t("Memory")} isAlarmed=${node.mem_alarm}
      share=${node.mem_used / Number(node.mem_limit)}
      text=${usage(bytes(node.mem_used), bytes(node.mem_limit))} />
    <${Gauge} label=${t("Disk")} isAlarmed=${node.disk_free_alarm} share=${least / free}
      text=${t("{free} free, alarm at {least}", { free: bytes(free), least: bytes(least) })} />
    <${Gauge} label=${t("File descriptors")} share=${node.fd_used / Number(node.fd_total)}
      text=${usage(node.fd_used, count(node.fd_total))} />
    <${Facts} facts=${[
      [t("Uptime"), roughDuration(node.uptime)],
      [t("Listeners"), html`<${Badges}>${protocols}<//>`],
      [t("Data"), html`<code>${node.db_dir}</code>`],
      ...inCluster,
    ]} />`;
}

const isInTrouble = (node) =>
  !node.running ||
  Boolean(node.paused) ||
  node.mem_alarm ||
  node.disk_free_alarm ||
  node.etcd_role === "down";

const Nodes = ({ nodes, listeners }) =>
  nodes.map(
    (node) => html`
    <${Card} key=${node.name} title=${t("Node {name}", node)}>
      <${Node} node=${node} listeners=${listeners} />
    <//>`,
  );

function Discarded() {
  const answer = useApi("discards", { columns: "total" });
  return html`
    <${Card} title=${t("Discards")} actions=${html`<a href=${href(["discards"])}>${t("Details")}</a>`}>
      <${Loaded} answer=${answer}>${({ total }) => html`<${DiscardCounts} byCause=${total} />`}<//>
    <//>`;
}

function Delayed({ unknown }) {
  const vhosts = useApi("vhosts", { columns: "messages_delayed" }, { every: 5000 }).data;
  const total = vhosts?.reduce((sum, vhost) => sum + vhost.messages_delayed, 0);
  return html`<a href=${longestQueues("messages_delayed")}>${vhosts ? atLeast(total, unknown) : "…"}</a>`;
}

function Figures({ overview }) {
  const { queue_totals: totals, message_stats: stats, object_totals: objects } = overview;
  const { monitors } = useUser();
  const nodes = useApi(monitors && "nodes", {}, { every: 5000 });
  const troubled = nodes.data?.filter(isInTrouble) ?? [];
  const cards = (some) => html`<${Nodes} nodes=${some} listeners=${overview.listeners} />`;
  const unknown = totals.queues_unknown;
  const total = (name) => html`<a href=${href([name])}>${count(objects[name])}</a>`;
  const length = (name) =>
    html`<a href=${longestQueues(name)}>${atLeast(totals[name], unknown)}</a>`;
  return html`
    ${troubled.length > 0 && html`<div class="columns">${cards(troubled)}</div>`}
    <${Tiles} tiles=${[
      [t("Ready"), length("messages_ready")],
      [t("Unacknowledged"), length("messages_unacknowledged")],
      [t("Delayed"), html`<${Delayed} unknown=${unknown} />`],
      [t("Queues"), total("queues")],
      [t("Connections"), total("connections")],
      [t("Consumers"), total("consumers")],
    ]} />
    ${
      unknown > 0 &&
      html`<p class="faint">
        ${t("These figures leave out {unknown} {unknown|queue that is|queues that are} out of reach.", { unknown })}
      </p>`
    }
    <div class="columns">
      <${RatesChart} stats=${stats} hasHour=${monitors} />
      <${LengthsChart} totals=${totals} hasHour=${monitors} />
    </div>
    <div class="columns">
      <${Attention} />
      <div class="stack">
        ${
          monitors &&
          html`<${Loaded} answer=${nodes}>${(all) => cards(all.filter((node) => !isInTrouble(node)))}<//>`
        }
        <${Discarded} />
      </div>
    </div>`;
}

export function Overview() {
  const answer = useApi("overview", { columns: COLUMNS, ...useSamples("msg_rates", "lengths") });
  const summary = answer.data && `Leveret ${answer.data.product_version} · ${answer.data.node}`;
  return html`
    <${Page} title=${t("Overview")} summary=${summary}>
      <${Loaded} answer=${answer}>${(overview) => html`<${Figures} overview=${overview} />`}<//>
    <//>`;
}
