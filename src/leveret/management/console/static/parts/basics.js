// The small pieces that every page is made of.
import { t, visible } from "../lib/i18n.js";
import { href } from "../lib/router.js";
import { classes, html, useEffect } from "../lib/ui.js";
import { Icon } from "./icon.js";

export const Button = ({ icon, tone, children, ...rest }) => html`
  <button type="button" class=${classes("button", tone)} ...${rest}>
    ${icon && html`<${Icon} name=${icon} />`}${children}
  </button>`;

export const IconButton = ({ label, ...rest }) =>
  html`<${Button} tone="quiet square" aria-label=${label} title=${label} ...${rest} />`;

export const Badge = ({ tone, title, children }) =>
  html`<span class=${classes("badge", tone)} title=${title}>${children}</span>`;

export const Badges = ({ children }) => html`<span class="badges">${children}</span>`;

/** Shows a badge for each title that is not false or empty. */
export const Features = ({ titles }) => html`
  <${Badges}>
    ${[...new Set(titles.filter(Boolean))].map((title) => html`<${Badge} tone="outline">${visible(title)}<//>`)}
  <//>`;

export const Notice = ({ tone = "info", action, children }) => html`
  <div class="notice ${tone}" role=${tone === "error" ? "alert" : "status"}>
    <${Icon} name=${tone} />
    <div>${children}</div>
    ${action}
  </div>`;

export const Empty = ({ icon = "info", title, children }) => html`
  <div class="empty">
    <${Icon} name=${icon} />
    <strong>${title}</strong>
    ${children && html`<p>${children}</p>`}
  </div>`;

export const Card = ({ title, actions, isFlush, children }) => html`
  <section class=${classes("card", isFlush && "flush")} aria-label=${title}>
    ${title && html`<header><h2>${title}</h2><div class="actions">${actions}</div></header>`}
    ${children}
  </section>`;

/** `parent` is the address and the title of the list that it belongs to. */
export function Page({ title, parent, summary, actions, children }) {
  useEffect(() => {
    document.title = `${visible(title)} · Leveret`;
  }, [title]);
  return html`
    <header class="page-head">
      <div>
        ${
          parent &&
          html`
          <a class="parent" href=${parent[0]}><${Icon} name="previous" />${parent[1]}</a>`
        }
        <h1 class="name">${visible(title)}</h1>
      </div>
      <div class="actions">${actions}</div>
      ${summary && html`<div class="summary">${summary}</div>`}
    </header>
    ${children}`;
}

/** Each tab is its address's last segment, its title, and perhaps a figure. */
export const Tabs = ({ base, query, current = "", tabs }) => html`
  <nav class="tabs" aria-label=${t("Sections")}>
    ${tabs.filter(Boolean).map(
      ([name, title, figure]) => html`
      <a href=${href(name ? [...base, name] : base, query)} aria-current=${name === current && "page"}>
        ${title}${figure !== undefined && html` <span class="figure">${figure}</span>`}
      </a>`,
    )}
  </nav>`;

export const Choices = ({ label, value, options, onChange }) => html`
  <div class="choices" role="group" aria-label=${label}>
    ${options.map(
      ([name, title]) => html`
      <button type="button" aria-pressed=${name === value} onClick=${() => onChange(name)}>
        ${title}
      </button>`,
    )}
  </div>`;

export const Tiles = ({ tiles }) => html`
  <dl class="tiles">
    ${tiles.filter(Boolean).map(
      ([label, figure]) => html`
      <div><dt>${label}</dt><dd>${figure}</dd></div>`,
    )}
  </dl>`;

/** Labels with their values. A row with no value is left out. */
export const Facts = ({ facts }) => html`
  <dl class="facts">
    ${facts
      .filter((fact) => fact && (fact[1] || fact[1] === 0))
      .map(
        ([label, value]) => html`
      <dt>${label}</dt><dd class="name">${value}</dd>`,
      )}
  </dl>`;

export const Forbidden = ({ children }) =>
  html`<${Empty} icon="permissions" title=${t("You may not see this")}>${children}<//>`;

export function Failure({ error }) {
  if (error.status === 404) {
    return html`<${Empty} icon="search" title=${t("Not found")}>
      ${t("It does not exist, or it has been deleted.")}<//>`;
  }
  if (error.status === 401 || error.status === 403) {
    return html`<${Forbidden}>${error.message}<//>`;
  }
  return html`<${Empty} icon="error" title=${t("This could not be loaded")}>${error.message}<//>`;
}

/** Takes an answer of `useApi`, and as its child a function of the data. */
export function Loaded({ answer: { data, error }, children }) {
  if (data !== undefined) return children(data);
  if (error) return html`<${Failure} error=${error} />`;
  return html`<div class="loading" role="status">${t("Loading…")}</div>`;
}
