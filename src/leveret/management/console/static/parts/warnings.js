// What is wrong with the broker itself, at the top of every page.
import { unreachableSince } from "../lib/api.js";
import { clock } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { href } from "../lib/router.js";
import { useStore } from "../lib/store.js";
import { html, useLayoutEffect, useRef } from "../lib/ui.js";
import { usePlaces } from "../lib/user.js";
import { Notice } from "./basics.js";

/** The refusal of a health check, while it fails. */
function useFailure(check) {
  const { error } = useApi(check && `health/checks/${check}`, {}, { every: 5000 });
  return error?.status === 503 && error;
}

const alarmText = ({ reason }) =>
  /disk/.test(reason)
    ? t("Disk alarm: publishers are blocked until there is more free space. Consumers go on.")
    : t("Memory alarm: publishers are blocked until memory is freed. Consumers go on.");

const DownNodes = ({ names }) => html`
  <${Notice} tone="error">
    ${t(
      "{count|Node|Nodes} {names} {count|is|are} down or out of reach. Figures leave out what is there.",
      { count: names.length, names: names.join(", ") },
    )}${" "}
    <a href=${href(["queues"], { attention: true })}>${t("See the queues")}</a>
  <//>`;

const OutOfService = ({ reason }) =>
  /drained/.test(reason)
    ? html`<${Notice} tone="warning">${t("This node has been drained, and leads no queue that another can.")}<//>`
    : html`<${Notice} tone="error">
        ${t("This node is cut off from its cluster, and serves no clients. What you see may be out of date.")}<//>`;

function Notices() {
  const since = useStore(unreachableSince);
  const { nodes, downNodes } = usePlaces();
  const alarm = useFailure("alarms");
  const outage = useFailure(nodes.length > 1 && "is-in-service");
  if (since) {
    return html`<${Notice} tone="error">
      ${t(
        "The broker has not answered since {time}. What you see may be out of date. Trying again…",
        { time: clock(since) },
      )}<//>`;
  }
  return html`
    ${outage && html`<${OutOfService} reason=${outage.reason} />`}
    ${downNodes.length > 0 && html`<${DownNodes} names=${downNodes} />`}
    ${alarm && html`<${Notice} tone="error">${alarmText(alarm)}<//>`}`;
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
