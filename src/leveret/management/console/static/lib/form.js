// What has been typed into a form, and where its errors are shown.
import { t } from "./i18n.js";
import { toJson } from "./json.js";
import { Store } from "./store.js";
import { useState } from "./ui.js";
import { useUser } from "./user.js";

const DRAFTS_MAX = 50;

// Drafts are kept only in memory, since a message or a URI may be secret.
const drafts = new Map();

/** The one input that is at fault, as `{id, message}`. */
export const fault = new Store(null);

/**
 * Returns `initial` with the user's edits applied, and a function that gives each field's props. An
 * edit is dropped when its value in `initial` changes, so that no form overwrites a value that it
 * has not shown.
 */
function bind(initial, edits, setEdits) {
  const holds = ([name, { base }]) => base === undefined || base === toJson(initial[name]);
  const edited = Object.entries(edits).filter(holds);
  const values = {
    ...initial,
    ...Object.fromEntries(edited.map(([name, { value }]) => [name, value])),
  };
  const field = (name) => ({
    name,
    value: values[name],
    onChange: (value) =>
      setEdits((earlier) => ({ ...earlier, [name]: { value, base: toJson(initial[name]) } })),
  });
  return [values, field];
}

/** Returns the values, and a function from a value's name to the props of its field. */
export const useForm = (initial) => bind(initial, ...useState({}));

/**
 * Like `useForm`, but the same user finds the edits again when a form with this `subject` next
 * opens. The third result is the `draft` for its dialog.
 */
export function useDraft(subject, initial) {
  const [key] = useState(toJson([useUser().name, subject]));
  const [edits, setEdits] = useState(drafts.get(key) ?? {});
  const [isRestored, setRestored] = useState(drafts.has(key));
  function keep(update) {
    setEdits((earlier) => {
      const later = update(earlier);
      drafts.delete(key);
      // A virtual host alone is no draft, since the form fills that in by itself.
      if (Object.keys(later).some((name) => name !== "vhost")) drafts.set(key, later);
      if (drafts.size > DRAFTS_MAX) drafts.delete(drafts.keys().next().value);
      return later;
    });
  }
  const draft = {
    isRestored,
    isKept: () => drafts.has(key),
    discard: () => drafts.delete(key),
    startOver() {
      keep(() => ({}));
      setRestored(false);
    },
  };
  return [...bind(initial, edits, keep), draft];
}

/** Combines drafts into one, for a form whose later fields depend on its earlier ones. */
export const joined = (...parts) => ({
  isRestored: parts.some((part) => part.isRestored),
  isKept: () => parts.some((part) => part.isKept()),
  discard: () => parts.forEach((part) => part.discard()),
  startOver: () => parts.forEach((part) => part.startOver()),
});

/** Says why an input is invalid. The browser's own text would not be in the page's language. */
function validationText({ validity, min, max, type }) {
  if (validity.badInput || validity.stepMismatch) return t("It must be a whole number.");
  if (validity.rangeUnderflow) return t("It must be at least {min}.", { min: Number(min) });
  if (validity.rangeOverflow) return t("It must be at most {max}.", { max: Number(max) });
  return type === "file" ? t("Choose a file.") : t("This is required.");
}

/** The input that the error names, or that holds the name that it is about. */
function inputFor(form, { field, parameters }) {
  const inputs = [...form.querySelectorAll("[data-field]:enabled")];
  const holdsName = ({ value, dataset }) =>
    value === parameters?.name && dataset.kind === parameters.kind;
  return (
    inputs.find(({ dataset }) => dataset.field === field) ??
    inputs.find(holdsName) ??
    inputs.find(({ dataset }) => field?.startsWith(`${dataset.field}.`))
  );
}

function showFault(input, message) {
  fault.set({ id: input.id, message });
  input.focus();
  requestAnimationFrame(() => input.parentElement?.scrollIntoView({ block: "nearest" }));
}

/**
 * Runs a form's action. Returns the `props` of the form, whether the action is under way, and its
 * `error`, unless that is shown beside an input.
 */
export function useAction(action) {
  const [{ isBusy, error }, setState] = useState({});
  async function onSubmit(event) {
    event.preventDefault();
    if (isBusy) return;
    const form = event.currentTarget;
    fault.set(null);
    const invalid = form.querySelector(":is(input, select, textarea):invalid");
    if (invalid) {
      setState({});
      return showFault(invalid, validationText(invalid));
    }
    setState({ isBusy: true });
    try {
      await action(form);
      setState({});
    } catch (failure) {
      const input = inputFor(form, failure);
      if (input) showFault(input, failure.message);
      setState({ error: input ? undefined : failure });
    }
  }
  const onInput = ({ target }) => target.id === fault.value?.id && fault.set(null);
  return { props: { noValidate: true, onSubmit, onInput }, isBusy, error };
}
