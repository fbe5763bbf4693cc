// Combines the API's map and the route of a test message into one graph.
import { t, visible } from "../lib/i18n.js";
import { toJson } from "../lib/json.js";
import { pairsText } from "../parts/values.js";

const HOPS_MAX = 150;
const BACKDROP_NODES_MAX = 40; // Among more, the ends of a path would be screens apart.

const nodeId = (kind, name) => `${kind}:${name}`;

function labelOf({ via, routing_key: key, arguments: table }) {
  if (via === "alternate") return t("alternate");
  if (via === "dead_letter") return t("dead letters");
  const { "x-match": match, ...headers } = table;
  return [visible(key), ...pairsText(headers), ...pairsText(match ? { "x-match": match } : {})]
    .filter(Boolean)
    .join(", ");
}

/** Bindings with the same two ends share an edge. Hops that the map had no room for are added. */
export function buildGraph(map, probe) {
  const nodes = new Map(map.nodes.map((node) => [nodeId(node.kind, node.name), node]));
  const ids = [...nodes.keys()];
  const edges = new Map();
  function join(from, to, step) {
    const id = toJson([from, to, step.via]);
    if (!edges.has(id))
      edges.set(id, { id, from, to, via: step.via, labels: new Set(), lit: new Set() });
    edges.get(id).labels.add(labelOf(step));
    return edges.get(id);
  }
  function light(kind, name) {
    const id = nodeId(kind, name);
    nodes.set(id, { kind, name, ...nodes.get(id), isLit: true });
    return id;
  }
  for (const edge of map.edges) join(ids[edge.source], ids[edge.destination], edge);
  if (probe) light("exchange", probe.exchange);
  for (const hop of probe?.hops.slice(0, HOPS_MAX) ?? []) {
    const edge = join(
      light("exchange", hop.source),
      light(hop.destination_type, hop.destination),
      hop,
    );
    edge.lit.add(labelOf(hop));
  }
  if (!probe || nodes.size <= BACKDROP_NODES_MAX) return { nodes, edges: [...edges.values()] };
  return {
    nodes: new Map([...nodes].filter(([, node]) => node.isLit)),
    edges: [...edges.values()].filter((edge) => edge.lit.size),
  };
}
