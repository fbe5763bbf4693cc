// Links to the page of each kind of object. A page that the user may not see gets no link.
import { exchangeInPath } from "../lib/api.js";
import { exchangeLabel } from "../lib/format.js";
import { visible } from "../lib/i18n.js";
import { href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { useUser, useVhostNames } from "../lib/user.js";

function Link({ to, text, isOpenTo }) {
  const user = { ...useUser(), vhosts: useVhostNames() };
  return isOpenTo(user)
    ? html`<a class="name" href=${href(to)}>${visible(text)}</a>`
    : html`<span class="name">${visible(text)}</span>`;
}

const link = (to, text, isOpenTo) => html`<${Link} ...${{ to, text, isOpenTo }} />`;

const administrators = (user) => user.administers;
const thoseIn = (vhost) => (user) => user.administers || user.vhosts?.includes(vhost);
const ownerOrMonitors = (owner) => (user) => user.monitors || user.name === owner;

export const queueLink = (vhost, name) => link(["queues", vhost, name], name, thoseIn(vhost));
export const exchangeLink = (vhost, name) =>
  link(["exchanges", vhost, exchangeInPath(name)], exchangeLabel(name), thoseIn(vhost));
export const connectionLink = ({ name, user }, text = name) =>
  link(["connections", name], text, ownerOrMonitors(user));
export const channelLink = ({ name, user, user_provided_name: given }) =>
  html`${link(["channels", name], name, ownerOrMonitors(user))}${given && html`<small class="name">${visible(given)}</small>`}`;
export const vhostLink = (name) => link(["vhosts", name], name, administrators);
export const userLink = (name) => name && link(["users", name], name, administrators);

export function policyLink(vhost, name, isOperators) {
  const address = href(isOperators ? ["policies", "operator"] : ["policies"], {
    vhost,
    search: name,
  });
  return name && html`<a class="name" href=${address}>${visible(name)}</a>`;
}
