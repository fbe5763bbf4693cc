// Tables of arguments, headers and properties.
import { bytes, duration } from "../lib/format.js";
import { toJson } from "../lib/json.js";
import { findArgument } from "../lib/known-arguments.js";
import { html } from "../lib/ui.js";
import { Badges, Facts } from "./basics.js";

export const valueText = (value) => (typeof value === "string" && value ? value : toJson(value));

export const code = (value) => html`<code class="name">${valueText(value)}</code>`;

export const pairsText = (table) =>
  Object.entries(table).map(([name, value]) => `${name}: ${valueText(value)}`);

export const Pairs = ({ table }) => html`
  <${Badges}>${pairsText(table).map((text) => html`<code class="pair name">${text}</code>`)}<//>`;

export function inPlainUnits(kind, value) {
  if (typeof value !== "number" || !(value >= 1000)) return "";
  return kind === "duration" ? duration(value) : kind === "bytes" ? bytes(value) : "";
}

/** With what each of the `known` ones means. */
export function Values({ title, table, known = [] }) {
  const facts = Object.entries(table).map(([name, value]) => {
    const about = findArgument(known, name);
    const plain = inPlainUnits(about?.kind, value);
    return [
      code(name),
      html`${code(value)}${plain && ` (${plain})`}${about && html`<small>${about.help}</small>`}`,
    ];
  });
  return facts.length > 0 && html`<h3>${title}</h3><${Facts} facts=${facts} />`;
}
