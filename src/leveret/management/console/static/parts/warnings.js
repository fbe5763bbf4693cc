// What is wrong with the broker itself, at the top of every page.
import { unreachableSince } from "../lib/api.js";
import { clock } from "../lib/format.js";
import { conditionTexts, t } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { href } from "../lib/router.js";
import { useStore } from "../lib/store.js";
import { html, useLayoutEffect, useRef } from "../lib/ui.js";
import { usePlaces } from "../lib/user.js";
import { Notice } from "./basics.js";
import { exchangeLink, queueLink } from "./links.js";

const QUEUES_SHOWN = 10;

/** One line that says what is wrong. It opens to the remedy, and to what is affected. */
function Condition({ condition, showsNode }) {
  const { name, severity, detail, queues, parameters } = condition;
  const { sentence, remedy } = conditionTexts(condition);
  const shown = queues.slice(0, QUEUES_SHOWN);
  const link = ({ virtual_host: vhost, name, readable_name: text }) =>
    (text.startsWith("exchange") ? exchangeLink : queueLink)(vhost, name);
  const hasQueues = queues.length > 0 || name === "nodes_down";
  const action =
    hasQueues && html`<a href=${href(["queues"], { attention: true })}>${t("See the queues")}</a>`;
  return html`<${Notice} tone=${severity} action=${action}>
    <details>
      <summary>${showsNode && html`<strong>${condition.seen_by[0]}: </strong>`}${sentence}</summary>
      <p>${remedy}</p>
      ${detail && html`<p><code>${detail}</code></p>`}
      ${
        shown.length > 0 &&
        html`<p>
          ${shown.map((queue, index) => [index > 0 && ", ", link(queue)])}
          ${parameters.count > shown.length && ", …"}
        </p>`
      }
    </details>
  <//>`;
}

function Notices() {
  const since = useStore(unreachableSince);
  const { nodes } = usePlaces();
  const { data: conditions = [] } = useApi("health/conditions", {}, { every: 5000 });
  if (since) {
    return html`<${Notice} tone="error">
      ${t(
        "The broker has not answered since {time}. What you see may be out of date. Trying again…",
        { time: clock(since) },
      )}<//>`;
  }
  return conditions.map((condition) => {
    const showsNode = nodes.length > 1 && !condition.is_cluster_wide;
    const key = showsNode ? `${condition.name} ${condition.seen_by[0]}` : condition.name;
    return html`<${Condition} key=${key} condition=${condition} showsNode=${showsNode} />`;
  });
}

export function Warnings() {
  const element = useRef();
  // The banners are sticky. The style sheet needs their height to scroll the focus clear of them.
  useLayoutEffect(() => {
    const resizing = new ResizeObserver(([{ contentRect }]) =>
      document.documentElement.style.setProperty("--warnings-height", `${contentRect.height}px`),
    );
    resizing.observe(element.current);
    return () => resizing.disconnect();
  }, []);
  return html`<div class="warnings" ref=${element}><${Notices} /></div>`;
}
