// Tables of arguments, headers and properties.
import { bytes, duration } from "../lib/format.js";
import { visible } from "../lib/i18n.js";
import { isJson, toJson } from "../lib/json.js";
import { findArgument } from "../lib/known-arguments.js";
import { html } from "../lib/ui.js";
import { Badges, Facts } from "./basics.js";

/** A value of any type. A text is quoted if it could be taken for another value, as "5" for 5. */
export function valueText(value) {
  const isPlain = typeof value === "string" && value && !isJson(value) && visible(value) === value;
  return isPlain ? value : visible(toJson(value));
}

/** Shows a value that is always a string, such as a key or a pattern. */
export const code = (text) => html`<code class="name">${text === "" ? '""' : visible(text)}</code>`;

export const pairsText = (table) =>
  Object.entries(table).map(([name, value]) => `${visible(name)}: ${valueText(value)}`);

export const Pairs = ({ table }) => html`
  <${Badges}>${pairsText(table).map((text) => html`<code class="pair name">${text}</code>`)}<//>`;

export function inPlainUnits(kind, value) {
  if (typeof value !== "number" || !(value >= 1000)) return "";
  return kind === "duration" ? duration(value) : kind === "bytes" ? bytes(value) : "";
}

/** Shows a table of arguments, and explains the `known` ones. */
export function Values({ title, table, known = [] }) {
  const facts = Object.entries(table).map(([name, value]) => {
    const about = findArgument(known, name);
    const plain = inPlainUnits(about?.kind, value);
    return [
      code(name),
      html`${code(valueText(value))}${plain && ` (${plain})`}${about && html`<small>${about.help}</small>`}`,
    ];
  });
  return facts.length > 0 && html`<h3>${title}</h3><${Facts} facts=${facts} />`;
}
