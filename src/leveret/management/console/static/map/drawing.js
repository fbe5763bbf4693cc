// Draws a graph: boxes that are links, over lines in SVG.
import { exchangeInPath } from "../lib/api.js";
import { compact, exchangeLabel } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { href } from "../lib/router.js";
import { classes, html, useLayoutEffect, useMemo, useRef } from "../lib/ui.js";
import { Icon } from "../parts/icon.js";
import { COLUMN_GAP, layOut, NODE_HEIGHT, NODE_WIDTH } from "./layout.js";

const LABEL_LENGTH_MAX = 15;
const BACKWARD_SHIFT = 12; // Keeps a line back apart from a line forth between the same boxes.
const ZOOM_MIN = 0.7;

function Line({ route: { edge, slots, isBackward } }) {
  const y = (slot) => slot.y + (isBackward && slot.height === NODE_HEIGHT ? BACKWARD_SHIFT : 0);
  const [first, ...rest] = slots;
  const last = slots.at(-1);
  const start = `M${first.x + NODE_WIDTH} ${y(first)}`;
  const curves = rest.map((slot, index) => {
    const [bend, level] = [slot.x - COLUMN_GAP * 0.7, slot.x - COLUMN_GAP * 0.35];
    const end = slot.x + (slot === last ? 0 : NODE_WIDTH);
    return `C${bend} ${y(slots[index])} ${bend} ${y(slot)} ${level} ${y(slot)}H${end}`;
  });
  return html`
    <g class=${classes("edge", edge.via, edge.lit.size && "lit")}>
      <path d=${start + curves.join("")} />
      <path class="arrow" d=${isBackward ? `${start}l7-4v8z` : `M${last.x} ${y(last)}l-7-4v8z`} />
    </g>`;
}

/** All the lines that end at one box share a label there, which names the lit keys if any are. */
function Label({ routes }) {
  const edges = routes.map((route) => route.edge);
  const lit = edges.flatMap((edge) => [...edge.lit]);
  const all = [...new Set(edges.flatMap((edge) => [...edge.labels]))].filter(Boolean);
  const shown = lit.length ? lit.filter(Boolean) : all;
  if (!shown.length) return null;
  const more = shown.length > 1 ? ` +${shown.length - 1}` : "";
  const [letters, room] = [[...shown[0]], LABEL_LENGTH_MAX - more.length];
  const text = letters.length > room ? `${letters.slice(0, room - 1).join("")}…` : shown[0];
  const [{ slots, isBackward }] = routes;
  const end = slots.at(-1);
  return html`
    <text class=${classes(lit.length && "lit")} x=${end.x - 9} y=${end.y + (isBackward ? 26 : -6)}>
      ${text + more}<title>${all.join("\n")}</title>
    </text>`;
}

function Box({ vhost, node, place }) {
  const { kind, name, type, messages, consumers } = node;
  const about =
    kind === "queue" && type
      ? t("{ready} ready · {count} {count|consumer|consumers}", {
          ready: compact(messages),
          count: consumers,
        })
      : type;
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
      <span><b>${exchangeLabel(name)}</b><small>${about}</small></span>
    </a>`;
}

export function Drawing({ vhost, graph, probeKey }) {
  const { places, routes, width, height } = useMemo(() => layOut(graph), [graph]);
  const frame = useRef();
  const byEnd = Map.groupBy(routes, ({ edge, isBackward }) => (isBackward ? edge.id : edge.to));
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
          ${litLast.map((route) => html`<${Line} key=${route.edge.id} route=${route} />`)}
          ${[...byEnd].map(([id, ending]) => html`<${Label} key=${id} routes=${ending} />`)}
        </svg>
        ${[...graph.nodes].map(
          ([id, node]) => html`
          <${Box} key=${id} vhost=${vhost} node=${node} place=${places.get(id)} />`,
        )}
      </div>
    </div>`;
}
