// A header or a property of a message, shown by the type that it has in AMQP.
import { fromBase64, toHex } from "../lib/bytes.js";
import { bytes, moment } from "../lib/format.js";
import { t, visible } from "../lib/i18n.js";
import { toJson } from "../lib/json.js";
import { html } from "../lib/ui.js";

// Integers under these names are times, in milliseconds since 1970.
const TIMES_IN_MS = ["timestamp_in_ms", "x-deliver-at"];

const listOf = (texts) => texts.join(", ");

// Each type's title, and how its value is written.
const TYPES = {
  string: [t("Text"), (text) => visible(toJson(text))],
  binary: [t("Binary"), (text) => `<${toHex(fromBase64(text))}>`],
  integer: [t("Integer"), String],
  float: [t("Floating point"), (number) => String(number ?? NaN).replace(/^-?\d+$/, "$&.0")],
  decimal: [t("Decimal"), String],
  boolean: [t("Boolean"), String],
  timestamp: [t("Timestamp"), (seconds) => moment(Number(seconds) * 1000)],
  void: [t("No value"), () => "null"],
  array: [t("Array"), (items) => `[${listOf(items.map(textOf))}]`],
  table: [t("Table"), (fields) => `{${listOf(Object.entries(fields).map(fieldText))}}`],
  untyped: ["", (value) => visible(toJson(value))],
};

/** Wraps plain values for `TypedValue`. A node that runs release 0.1 sends no types. */
export const untyped = (table) =>
  Object.fromEntries(
    Object.entries(table).map(([name, value]) => [name, { type: "untyped", value }]),
  );

const textOf = ({ type, value }) => TYPES[type][1](value);
const fieldText = ([name, typed]) => `${visible(name)}: ${textOf(typed)}`;

function detailOf(name, { type, value }) {
  if (type === "binary") return bytes(fromBase64(value).length);
  if (type === "timestamp") return String(value);
  return type === "integer" && TIMES_IN_MS.includes(name) && moment(value);
}

export function TypedValue({ name, typed }) {
  const about = [TYPES[typed.type][0], detailOf(name, typed)].filter(Boolean).join(" · ");
  return html`<code class="name">${textOf(typed)}</code> <span class="type">${about}</span>`;
}
