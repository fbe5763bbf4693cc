// Links to the page of each kind of object.
import { exchangeInPath } from "../lib/api.js";
import { exchangeLabel } from "../lib/format.js";
import { href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { useUser } from "../lib/user.js";

const link = (segments, text) => html`<a class="name" href=${href(segments)}>${text}</a>`;

function AdministratorsLink({ list, name }) {
  return useUser().administers ? link([list, name], name) : html`<span class="name">${name}</span>`;
}

export const queueLink = (vhost, name) => link(["queues", vhost, name], name);
export const exchangeLink = (vhost, name) =>
  link(["exchanges", vhost, exchangeInPath(name)], exchangeLabel(name));
export const connectionLink = (name, text = name) => link(["connections", name], text);
export const channelLink = ({ name, user_provided_name: given }) =>
  html`${link(["channels", name], name)}${given && html`<small class="name">${given}</small>`}`;
export const vhostLink = (name) => html`<${AdministratorsLink} list="vhosts" name=${name} />`;
export const userLink = (name) => name && html`<${AdministratorsLink} list="users" name=${name} />`;

export function policyLink(vhost, name, isOperators) {
  const address = href(isOperators ? ["policies", "operator"] : ["policies"], {
    vhost,
    search: name,
  });
  return name && html`<a class="name" href=${address}>${name}</a>`;
}
