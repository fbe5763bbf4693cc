// Labelled inputs, each with a line that explains it, and with its error.
import { fault } from "../lib/form.js";
import { t, visible } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { useStore } from "../lib/store.js";
import { html, useEffect, useId, useLayoutEffect, useState } from "../lib/ui.js";
import { usualVhost, useVhostNames } from "../lib/user.js";

/** What has been typed, once the typing pauses. */
export function useSettled(text) {
  const [settled, setSettled] = useState(text);
  useEffect(() => {
    const timer = setTimeout(() => setSettled(text), 250);
    return () => clearTimeout(timer);
  }, [text]);
  return settled;
}

/** Returns the props of the input for the field `name`, and the line that shows its error. */
export function useInput(name) {
  const id = useId();
  const { id: faultyId, message } = useStore(fault) ?? {};
  const isInvalid = faultyId === id;
  const props = {
    id,
    "data-field": name,
    "aria-invalid": isInvalid || undefined,
    "aria-describedby": `${id}-fault ${id}-help`,
  };
  const line =
    isInvalid && html`<small id="${id}-fault" class="fault name" role="alert">${message}</small>`;
  return [props, line];
}

function Field({ name, label, help, warning, children }) {
  const [props, faultLine] = useInput(name);
  return html`
    <div class="field">
      <label for=${props.id}>${label}</label>
      ${children(props)}
      ${faultLine || (warning && html`<small class="doubt name" role="status">${warning}</small>`)}
      ${help && html`<small id="${props.id}-help">${help}</small>`}
    </div>`;
}

export const TextField = ({
  name,
  label,
  help,
  warning,
  value = "",
  onChange,
  tag = "input",
  ...rest
}) => html`
  <${Field} ...${{ name, label, help, warning }}>
    ${(
      props,
    ) => html`<${tag} spellcheck=${false} autocomplete="off" autocapitalize="off" value=${value}
      onInput=${(event) => onChange(event.target.value)} ...${props} ...${rest} />`}
  <//>`;

export const FileField = ({ name, label, ...rest }) => html`
  <${Field} name=${name} label=${label}>${(props) => html`<input type="file" ...${props} ...${rest} />`}<//>`;

/** An option is a value, or a value and its title. */
export const Select = ({ options, onChange, ...rest }) => html`
  <select onChange=${(event) => onChange(event.target.value)} ...${rest}>
    ${options
      .map((option) => [option].flat())
      .map(
        ([value, title = visible(value)]) => html`
      <option key=${value} value=${value}>${title}</option>`,
      )}
  </select>`;

export const SelectField = ({ name, label, help, ...rest }) => html`
  <${Field} ...${{ name, label, help }}>${(props) => html`<${Select} ...${props} ...${rest} />`}<//>`;

export function CheckField({ name, label, help, value, onChange, ...rest }) {
  const [props, faultLine] = useInput(name);
  return html`
    <div class="check">
      <input type="checkbox" checked=${value} onChange=${(event) => onChange(event.target.checked)}
        ...${props} ...${rest} />
      <label for=${props.id}>${label}</label>
      ${faultLine}
      ${help && html`<small id="${props.id}-help">${help}</small>`}
    </div>`;
}

/** Chooses a virtual host. With `right`, it offers only those where the user has that right. */
export function VhostField({ right, value, onChange, ...rest }) {
  const names = useVhostNames({ right });
  useLayoutEffect(() => {
    if (!value && names?.length) onChange(usualVhost(names));
  }, [names, value]);
  return html`<${SelectField} required label=${t("Virtual host")} value=${value} data-kind="vhost"
    options=${names ?? (value ? [value] : [])} onChange=${onChange} ...${rest} />`;
}

const strayCharacters = (name = "") =>
  visible(name) !== name &&
  t("Stray spaces or invisible characters are part of this name: “{name}”.", { name });

/** The name of a `kind` of object. It suggests those in the API's list `source`, if there is one. */
export function NameField({ source, kind, warning, ...rest }) {
  const id = useId();
  const search = useSettled(rest.value);
  const { data } = useApi(
    source,
    { search, columns: "name", page: 1, page_size: 20 },
    { every: 0 },
  );
  return html`
    <${TextField} list=${source ? id : undefined} data-kind=${kind}
      warning=${warning || strayCharacters(rest.value)} ...${rest} />
    ${
      source &&
      html`<datalist id=${id}>
        ${data?.items.map(({ name }) => name && html`<option value=${name} label=${visible(name)} />`)}
      </datalist>`
    }`;
}
