// Draws a graph: boxes that are links, over lines in SVG.
import { exchangeInPath } from "../lib/api.js";
import { compact, exchangeLabel } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { href } from "../lib/router.js";
import { classes, html, useLayoutEffect, useMemo, useRef } from "../lib/ui.js";
import { Icon } from "../parts/icon.js";
import { sharedLabel } from "./labels.js";
import { layOut, NODE_HEIGHT, NODE_WIDTH } from "./layout.js";

const GAP_MIN = 116; // Between columns, where the labels stand.
const LETTER_WIDTH = 7;
const BACKWARD_SHIFT = 12; // Separates opposite lines between the same two boxes.
const ZOOM_MIN = 0.7;

/** Lays the graph out with room between its columns for the longest label. */
function arrange(graph) {
  const bySource = Map.groupBy(graph.edges, (edge) => edge.from);
  const byEnd = Map.groupBy(layOut(graph, GAP_MIN).routes, endOf);
  const labels = new Map(
    [...byEnd].map(([end, routes]) => [
      end,
      sharedLabel(
        routes.map(({ edge }) => edge),
        bySource,
      ),
    ]),
  );
  const longest = Math.max(0, ...[...labels.values()].map((label) => label?.text.length ?? 0));
  const gap = Math.max(GAP_MIN, (longest + 2) * LETTER_WIDTH);
  return { ...layOut(graph, gap), labels, gap };
}

const endOf = ({ edge, isBackward }) => (isBackward ? edge.id : edge.to);

function Line({ route: { edge, slots, isBackward }, gap }) {
  const y = (slot) => slot.y + (isBackward && slot.height === NODE_HEIGHT ? BACKWARD_SHIFT : 0);
  const [first, ...rest] = slots;
  const last = slots.at(-1);
  const start = `M${first.x + NODE_WIDTH} ${y(first)}`;
  const curves = rest.map((slot, index) => {
    const [bend, level] = [slot.x - gap + GAP_MIN * 0.3, slot.x - gap + GAP_MIN * 0.65];
    const end = slot.x + (slot === last ? 0 : NODE_WIDTH);
    return `C${bend} ${y(slots[index])} ${bend} ${y(slot)} ${level} ${y(slot)}H${end}`;
  });
  return html`
    <g class=${classes("edge", edge.via, edge.lit.size && "lit")}>
      <path d=${start + curves.join("")} />
      <path class="arrow" d=${isBackward ? `${start}l7-4v8z` : `M${last.x} ${y(last)}l-7-4v8z`} />
    </g>`;
}

function Label({ label: { text, title, isLit }, route: { slots, isBackward } }) {
  const end = slots.at(-1);
  return html`
    <text class=${classes(isLit && "lit")} x=${end.x - 9} y=${end.y + (isBackward ? 26 : -6)}>
      ${text}<title>${title}</title>
    </text>`;
}

function aboutOf({ kind, type, messages, consumers, internal }) {
  if (kind !== "queue" || !type) return internal ? `${type} · ${t("Internal")}` : type;
  if (messages === null) return t("Out of reach");
  return t("{ready} ready · {count} {count|consumer|consumers}", {
    ready: compact(messages),
    count: consumers,
  });
}

function Box({ vhost, node, place }) {
  const { kind, name } = node;
  const style = {
    left: `${place.x}px`,
    top: `${place.y - NODE_HEIGHT / 2}px`,
    width: `${NODE_WIDTH}px`,
    height: `${NODE_HEIGHT}px`,
  };
  return html`
    <a class=${classes("node", kind, node.isLit && "lit")} style=${style} title=${name}
      href=${href([`${kind}s`, vhost, exchangeInPath(name)])}>
      <${Icon} name="${kind}s" />
      <span><b>${exchangeLabel(name)}</b><small>${aboutOf(node)}</small></span>
    </a>`;
}

export function Drawing({ vhost, graph, probeKey }) {
  const { places, routes, labels, gap, width, height } = useMemo(() => arrange(graph), [graph]);
  const frame = useRef();
  const labelled = [...Map.groupBy(routes, endOf)].filter(([end]) => labels.get(end));
  const litLast = routes.toSorted((a, b) => a.edge.lit.size - b.edge.lit.size);
  useLayoutEffect(() => {
    const holder = frame.current;
    const fit = () => {
      holder.firstChild.style.zoom = Math.min(
        Math.max((holder.offsetWidth - 18) / width, ZOOM_MIN),
        1,
      );
    };
    fit();
    addEventListener("resize", fit);
    return () => removeEventListener("resize", fit);
  }, [width]);
  useLayoutEffect(() => {
    const holder = frame.current;
    const lit = (
      holder.querySelector(".queue.lit") ?? holder.querySelector(".node.lit")
    )?.getBoundingClientRect();
    const seen = holder.getBoundingClientRect();
    if (lit && (lit.top < seen.top || lit.bottom > seen.bottom)) {
      holder.scrollTop += lit.top - seen.top - seen.height / 2;
    }
  }, [probeKey]);
  return html`
    <div class=${classes("map", probeKey && "probed")} ref=${frame}>
      <div style=${{ width: `${width}px`, height: `${height}px` }}>
        <svg width=${width} height=${height} aria-hidden="true">
          ${litLast.map((route) => html`<${Line} key=${route.edge.id} route=${route} gap=${gap} />`)}
          ${labelled.map(([end, [route]]) => html`<${Label} key=${end} label=${labels.get(end)} route=${route} />`)}
        </svg>
        ${[...graph.nodes].map(
          ([id, node]) => html`
          <${Box} key=${id} vhost=${vhost} node=${node} place=${places.get(id)} />`,
        )}
      </div>
    </div>`;
}
