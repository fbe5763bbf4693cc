// Edits a table of arguments or headers as rows of {name, kind, text}, explaining the known ones.
import { t } from "../lib/i18n.js";
import { parseJson, toJson } from "../lib/json.js";
import { findArgument } from "../lib/known-arguments.js";
import { html, useLayoutEffect, useRef } from "../lib/ui.js";
import { IconButton } from "./basics.js";
import { Select } from "./fields.js";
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
  Object.entries(table).map(([name, value]) => newRow(name, known, value));

export function toTable(rows) {
  const table = new Map();
  for (const row of rows) {
    if (table.has(row.name)) throw new Error(t("“{name}” is given twice.", row));
    table.set(row.name, valueOf(row));
  }
  return Object.fromEntries(table);
}

function valueOf({ name, kind, text }) {
  if (kind === "text" || kind === "choice") return text;
  const isNumeric = kind === "number" || WHOLE_KINDS.includes(kind);
  try {
    const value = parseJson(text);
    if (!isNumeric || ["number", "bigint"].includes(typeof value)) return value;
  } catch {
    // It is reported below.
  }
  throw new Error(
    isNumeric ? t("“{name}” must be a number.", { name }) : t("“{name}” must be JSON.", { name }),
  );
}

function ValueInput({ row: { name, about, kind, text }, onChange }) {
  const label = about ? name : t("Value");
  const choices = kind === "boolean" ? ["true", "false"] : about?.choices;
  if (choices) {
    return html`<${Select} aria-label=${label} value=${text} options=${choices} onChange=${onChange} />`;
  }
  return html`<input aria-label=${label} value=${text} spellcheck=${false} autocomplete="off"
    required=${kind !== "text"} placeholder=${about ? UNITS[kind] : label}
    inputmode=${WHOLE_KINDS.includes(kind) ? "numeric" : undefined}
    onInput=${(event) => onChange(event.target.value)} />`;
}

function Row({ row, onChange, onRemove }) {
  const { about, name, kind, text } = row;
  const plain = inPlainUnits(kind, Number(text));
  const retype = (chosen) => onChange({ kind: chosen, text: chosen === "boolean" ? "true" : text });
  return html`
    <div class="row">
      ${
        about
          ? html`<code class="name">${name}</code>`
          : html`
        <div class="own">
          <input required aria-label=${t("Key")} placeholder=${t("Key")} value=${name}
            spellcheck=${false} onInput=${(event) => onChange({ name: event.target.value })} />
          <${Select} aria-label=${t("Type")} value=${kind} options=${KINDS} onChange=${retype} />
        </div>`
      }
      <${ValueInput} row=${row} onChange=${(typed) => onChange({ text: typed })} />
      <${IconButton} icon="close" label=${t("Remove {name}", { name })} onClick=${onRemove} />
      ${about && html`<small>${plain && html`<b>${plain}</b> · `}${about.help}</small>`}
    </div>`;
}

export function TableEditor({ label, addLabel, known, value: rows, onChange }) {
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
        (row) => html`<${Row} key=${row.id} row=${row}
        onChange=${(changes) => edit(row, changes)} onRemove=${() => remove(row)} />`,
      )}
      <select ref=${choice} aria-label=${addLabel} onChange=${add} onKeyDown=${openList}>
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
    </fieldset>`;
}
