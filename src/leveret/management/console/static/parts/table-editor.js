// Edits a table of arguments or headers as rows of {name, kind, text}, explaining the known ones.
import { t } from "../lib/i18n.js";
import { parseJson, toJson } from "../lib/json.js";
import { findArgument } from "../lib/known-arguments.js";
import { fieldError } from "../lib/refusals.js";
import { html, useLayoutEffect, useRef } from "../lib/ui.js";
import { IconButton } from "./basics.js";
import { Select, useInput } from "./fields.js";
import { inPlainUnits } from "./values.js";

const OTHER = "?";
const KINDS = [
  ["text", t("Text")],
  ["number", t("Number")],
  ["boolean", t("Boolean")],
  ["json", "JSON"],
];
const WHOLE_KINDS = ["duration", "count", "bytes"];
const UNITS = { duration: t("ms"), bytes: t("bytes") };

let rowsMade = 0;

export function newRow(name, known, value) {
  const about = findArgument(known, name);
  const given = { string: "text", number: "number", boolean: "boolean" }[typeof value] ?? "json";
  const kind = about?.kind ?? (value === undefined ? "text" : given);
  const usual = about?.choices?.[0] ?? (kind === "boolean" ? "true" : "");
  const text = value === undefined ? usual : typeof value === "string" ? value : toJson(value);
  return { id: (rowsMade += 1), name, about, kind, text };
}

export const toRows = (table, known) =>
  Object.entries(table).map(([name, value]) => ({ ...newRow(name, known, value), id: `=${name}` }));

/** The table that the rows in one field of a form stand for. */
export function toTable(form, name) {
  const table = new Map();
  for (const row of form[name]) {
    const field = `${name}.${row.name}`;
    if (table.has(row.name)) throw fieldError(field, t("“{name}” is given twice.", row));
    table.set(row.name, valueOf(row, field));
  }
  return Object.fromEntries(table);
}

/** The table, or null while a row is not valid. */
export function draftTable(form, name) {
  try {
    return toTable(form, name);
  } catch {
    return null;
  }
}

function valueOf({ kind, text }, field) {
  if (kind === "text" || kind === "choice") return text;
  const isNumeric = kind === "number" || WHOLE_KINDS.includes(kind);
  try {
    const value = parseJson(text);
    if (!isNumeric || ["number", "bigint"].includes(typeof value)) return value;
  } catch {
    // It is reported below.
  }
  throw fieldError(field, isNumeric ? t("It must be a number.") : t("This is not valid JSON."));
}

function ValueInput({ row: { name, about, kind, text }, onChange, ...rest }) {
  const label = about ? name : t("Value");
  const choices = kind === "boolean" ? ["true", "false"] : about?.choices;
  if (choices) {
    return html`<${Select} aria-label=${label} value=${text} onChange=${onChange}
      options=${[...new Set([...choices, text])]} ...${rest} />`;
  }
  return html`<input aria-label=${label} value=${text} spellcheck=${false} autocomplete="off"
    required=${kind !== "text"} placeholder=${about ? UNITS[kind] : label}
    inputmode=${WHOLE_KINDS.includes(kind) ? "numeric" : undefined}
    onInput=${(event) => onChange(event.target.value)} ...${rest} />`;
}

function Row({ table, row, onChange, onRemove }) {
  const { about, name, kind, text } = row;
  const [valueProps, valueFault] = useInput(`${table}.${name}`);
  const [keyProps, keyFault] = useInput();
  const plain = inPlainUnits(kind, Number(text));
  const retype = (chosen) => onChange({ kind: chosen, text: chosen === "boolean" ? "true" : text });
  return html`
    <div class="row">
      ${
        about
          ? html`<code class="name">${name}</code>`
          : html`
        <div class="own">
          <input required aria-label=${t("Key")} placeholder=${t("Key")} value=${name} ...${keyProps}
            spellcheck=${false} onInput=${(event) => onChange({ name: event.target.value })} />
          <${Select} aria-label=${t("Type")} value=${kind} options=${KINDS} onChange=${retype} />
        </div>`
      }
      <${ValueInput} row=${row} onChange=${(typed) => onChange({ text: typed })} ...${valueProps} />
      <${IconButton} icon="close" label=${t("Remove {name}", { name })} onClick=${onRemove} />
      ${keyFault || valueFault}
      ${about && html`<small id="${valueProps.id}-help">${plain && html`<b>${plain}</b> · `}${about.help}</small>`}
    </div>`;
}

export function TableEditor({ name: table, label, addLabel, known, value: rows, onChange }) {
  const [props, faultLine] = useInput(table);
  const element = useRef();
  const choice = useRef();
  const wantsFocus = useRef(false);
  const unused = (each) => !rows.some((row) => row.name === each.name);
  const edit = (row, changes) => onChange(rows.map((r) => (r === row ? { ...r, ...changes } : r)));
  function add({ target }) {
    const name = target.value;
    target.value = "";
    wantsFocus.current = true;
    if (name) onChange([...rows, newRow(name === OTHER ? "" : name, known)]);
  }
  function remove(row) {
    onChange(rows.filter((other) => other !== row));
    choice.current.focus();
  }
  // An arrow key would choose the first entry of a closed list, before the others are seen.
  function openList(event) {
    if (!event.key.startsWith("Arrow") || !event.target.showPicker) return;
    event.preventDefault();
    event.target.showPicker();
  }
  useLayoutEffect(() => {
    if (wantsFocus.current)
      element.current.querySelector(".row:last-of-type :is(input, select)")?.focus();
    wantsFocus.current = false;
  }, [rows.length]);
  return html`
    <fieldset class="editor" ref=${element}>
      <legend>${label}</legend>
      ${rows.map(
        (row) => html`<${Row} key=${row.id} table=${table} row=${row}
        onChange=${(changes) => edit(row, changes)} onRemove=${() => remove(row)} />`,
      )}
      <select ref=${choice} aria-label=${addLabel} onChange=${add} onKeyDown=${openList} ...${props}>
        <option value="">${addLabel}…</option>
        ${known.map(
          ([title, group]) => html`
          <optgroup label=${title}>
            ${group.filter(unused).map(
              (each) => html`
              <option key=${each.name} value=${each.name}>${each.label} (${each.name})</option>`,
            )}
          </optgroup>`,
        )}
        <option value=${OTHER}>${t("Other…")}</option>
      </select>
      ${faultLine}
    </fieldset>`;
}
