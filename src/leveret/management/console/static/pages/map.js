import { exchangeInPath, path } from "../lib/api.js";
import { exchangeLabel } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { parseJson } from "../lib/json.js";
import { useApi } from "../lib/polling.js";
import { refusalText } from "../lib/refusals.js";
import { href, setQuery, useRoute } from "../lib/router.js";
import { html, useEffect, useMemo, useState } from "../lib/ui.js";
import { usualVhost, useVhostNames } from "../lib/user.js";
import { Drawing } from "../map/drawing.js";
import { buildGraph } from "../map/graph.js";
import { Card, Empty, Loaded, Notice, Page } from "../parts/basics.js";
import { Select } from "../parts/fields.js";
import { queueLink } from "../parts/links.js";
import { LazyInput } from "../parts/list.js";

const QUEUES_NAMED = 12;

const nameOf = (inPath) => (inPath === "amq.default" ? "" : inPath);

function headersOf(text) {
  try {
    const headers = parseJson(text || "{}");
    return Object.getPrototypeOf(headers) === Object.prototype ? headers : undefined;
  } catch {
    return undefined;
  }
}

const queueLinks = (vhost, names) => html`
  ${names.slice(0, QUEUES_NAMED).map((name, index) => html`${index ? ", " : " "}${queueLink(vhost, name)}`)}
  ${names.length > QUEUES_NAMED && "…"}`;

function Verdict({ vhost, answer: { data, error }, areHeadersValid }) {
  if (!areHeadersValid)
    return html`<${Notice} tone="warning">${t("The headers must be a JSON object.")}<//>`;
  if (error) return html`<${Notice} tone="error">${error.message}<//>`;
  if (!data)
    return html`<${Notice}>${t("Type a routing key to light up its path. Nothing is published.")}<//>`;
  const { queues, refusal, obstacles, may_publish: mayPublish } = data;
  if (refusal) {
    return html`<${Notice} tone="error">
      ${t("The broker would refuse this message.")} ${refusalText(refusal)}<//>`;
  }
  const blocked = (code, text) => {
    const names = obstacles.filter((each) => each.code === code).map(({ queue }) => queue);
    return names.length > 0 && html`<p>${text}${queueLinks(vhost, names)}</p>`;
  };
  const reached = t("This message would reach {count} {count|queue|queues}:", {
    count: queues.length,
  });
  const routed = t("This message is routed to {count} {count|queue|queues}:", {
    count: queues.length,
  });
  return html`
    <${Notice} tone=${queues.length && !obstacles.length ? "good" : "warning"}>
      ${
        queues.length
          ? html`<p>${obstacles.length ? routed : reached}${queueLinks(vhost, queues)}</p>`
          : html`<p>${t("This message would reach no queue.")}</p>`
      }
      ${blocked("full", t("It would be refused by what is full:"))}
      ${blocked("down", t("It would be refused by what is down:"))}
      ${!mayPublish && html`<p>${t("Your own user may not publish it.")}</p>`}
    <//>`;
}

/** The exchange with the most bindings is the likeliest one to be asked about. */
function busiest({ nodes, edges }) {
  const bySource = Map.groupBy(
    edges.filter((edge) => edge.via === "binding"),
    (edge) => edge.source,
  );
  const [most] = [...bySource].sort(([, a], [, b]) => b.length - a.length);
  return exchangeInPath(most && nodes[most[0]].name);
}

function Explorer({ vhost, map }) {
  const { query } = useRoute();
  const [suggested] = useState(() => busiest(map));
  const from = query.from ?? query.exchange ?? suggested;
  const exchanges = map.nodes
    .filter((node) => node.kind === "exchange")
    .map((node) => exchangeInPath(node.name));
  const list = map.truncated && path`exchanges/${vhost}`;
  const further = useApi(list, { columns: "name", page: 1, page_size: 500 }, { every: 0 }).data;
  exchanges.push(...(further?.items.map(({ name }) => exchangeInPath(name)) ?? []));
  const options = [...new Set([...exchanges, from, "amq.default"])].sort();
  const headers = headersOf(query.headers);
  const isProbing = headers && Boolean(query.from || query.key || query.headers);
  const body = { routing_key: query.key ?? "", headers };
  const answer = useApi(isProbing && path`exchanges/${vhost}/${from}/explain`, {}, { body });
  const probe = answer.data?.refusal ? undefined : answer.data;
  // The address must ask the same question for another user, or after the bindings have changed.
  useEffect(() => {
    if (isProbing && !(query.from && query.vhost)) setQuery({ vhost, from });
  }, [isProbing, query.from, query.vhost]);
  const graph = useMemo(
    () => buildGraph(map, probe && { exchange: nameOf(from), hops: probe.hops }),
    [map, probe],
  );
  return html`
    <div class="toolbar probe">
      <div>
        <label for="from">${t("Exchange")}</label>
        <${Select} id="from" value=${from} options=${options.map((name) => [name, exchangeLabel(nameOf(name))])}
          onChange=${(name) => setQuery({ from: name })} />
      </div>
      <div>
        <label for="key">${t("Routing key")}</label>
        <${LazyInput} id="key" type="search" value=${query.key} placeholder="order.eu.paid"
          onSettle=${(key) => setQuery({ key })} />
      </div>
      <div>
        <label for="headers">${t("Headers")}</label>
        <${LazyInput} id="headers" value=${query.headers} placeholder='{"region": "eu"}'
          onSettle=${(text) => setQuery({ headers: text })} />
      </div>
    </div>
    <${Verdict} vhost=${vhost} answer=${answer} areHeadersValid=${Boolean(headers)} />
    <${Drawing} vhost=${vhost} graph=${graph} probeKey=${probe && answer.request} />
    <footer class="map-legend">
      <span><i />${t("Binding")}</span>
      <span><i class="default" />${t("By name, or alternate")}</span>
      <span><i class="dead_letter" />${t("Dead letters")}</span>
    </footer>`;
}

export function RoutingMap() {
  const { query } = useRoute();
  const vhosts = useVhostNames();
  const vhost = query.vhost ?? usualVhost(vhosts);
  const { exchange, queue } = query;
  const answer = useApi(vhost && path`map/${vhost}`, { exchange, queue });
  const focus = queue ?? exchange;
  const nothing = html`<${Empty} icon="map" title=${t("Nothing to draw yet")}>
    ${t("Queues, exchanges and the bindings between them appear here.")}<//>`;
  const summary =
    focus &&
    html`
    <span class="name">${t("What leads to and from “{name}”.", { name: focus })}</span>
    <a href=${href(["map"], { vhost })}>${t("Show everything")}</a>`;
  const choose = (name) => setQuery({ vhost: name, exchange: "", queue: "", from: "" });
  return html`
    <${Page} title=${t("Map")} summary=${summary} actions=${
      vhosts?.length > 1 &&
      html`
      <label class="faint" for="vhost">${t("Virtual host")}</label>
      <${Select} id="vhost" value=${vhost} options=${vhosts} onChange=${choose} />`
    }>
      ${
        answer.data?.truncated &&
        html`
        <${Notice}>${t("Only a part fits on the map. A routing key still shows its own path, and each queue and exchange has a map of its own.")}<//>`
      }
      <${Card} isFlush>
        ${
          vhosts?.length === 0
            ? nothing
            : html`
          <${Loaded} answer=${answer}>
            ${(map) => (map.nodes.length ? html`<${Explorer} key=${focus} vhost=${vhost} map=${map} />` : nothing)}
          <//>`
        }
      <//>
    <//>`;
}
