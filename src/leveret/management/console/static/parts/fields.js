// Labelled inputs, each with a line that explains it.
import { t } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { html, useEffect, useId, useLayoutEffect, useState } from "../lib/ui.js";
import { usualVhost, useVhostNames } from "../lib/user.js";

/** Gives the values, and a function from a value's name to the props of its field. */
export function useForm(initial) {
  const [values, setValues] = useState(initial);
  const field = (name) => ({
    value: values[name],
    onChange: (value) => setValues((earlier) => ({ ...earlier, [name]: value })),
  });
  return [values, field];
}

/** What has been typed, once the typing pauses. */
export function useSettled(text) {
  const [settled, setSettled] = useState(text);
  useEffect(() => {
    const timer = setTimeout(() => setSettled(text), 250);
    return () => clearTimeout(timer);
  }, [text]);
  return settled;
}

function Field({ label, help, children }) {
  const id = useId();
  return html`
    <div class="field">
      <label for=${id}>${label}</label>
      ${children({ id, "aria-describedby": help ? `${id}-help` : undefined })}
      ${help && html`<small id="${id}-help">${help}</small>`}
    </div>`;
}

export const TextField = ({ label, help, onChange, tag = "input", ...rest }) => html`
  <${Field} label=${label} help=${help}>
    ${(ids) => html`<${tag} spellcheck=${false} autocomplete="off" autocapitalize="off"
      onInput=${(event) => onChange(event.target.value)} ...${ids} ...${rest} />`}
  <//>`;

/** An option is a value, or a value and its title. */
export const Select = ({ options, onChange, ...rest }) => html`
  <select onChange=${(event) => onChange(event.target.value)} ...${rest}>
    ${options
      .map((option) => [option].flat())
      .map(
        ([value, title = value]) => html`
      <option key=${value} value=${value}>${title}</option>`,
      )}
  </select>`;

export const SelectField = ({ label, help, ...rest }) => html`
  <${Field} label=${label} help=${help}>${(ids) => html`<${Select} ...${ids} ...${rest} />`}<//>`;

export function CheckField({ label, help, value, onChange, ...rest }) {
  const id = useId();
  return html`
    <div class="check">
      <input type="checkbox" id=${id} checked=${value} aria-describedby=${help && `${id}-help`}
        onChange=${(event) => onChange(event.target.checked)} ...${rest} />
      <label for=${id}>${label}</label>
      ${help && html`<small id="${id}-help">${help}</small>`}
    </div>`;
}

export function VhostField({ value, onChange, ...rest }) {
  const names = useVhostNames();
  useLayoutEffect(() => {
    if (!value && names?.length) onChange(usualVhost(names));
  }, [names]);
  return html`<${SelectField} required label=${t("Virtual host")} value=${value}
    options=${names ?? (value ? [value] : [])} onChange=${onChange} ...${rest} />`;
}

/** Suggests the names in one of the API's lists that hold what has been typed. */
export function NameField({ source, ...rest }) {
  const id = useId();
  const search = useSettled(rest.value);
  const { data } = useApi(
    source,
    { search, columns: "name", page: 1, page_size: 20 },
    { every: 0 },
  );
  return html`
    <${TextField} list=${id} ...${rest} />
    <datalist id=${id}>
      ${data?.items.map(({ name }) => name && html`<option value=${name} />`)}
    </datalist>`;
}
