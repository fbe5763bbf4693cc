// One modal dialog at a time, and the short notes that say what was done.
import { t } from "../lib/i18n.js";
import { useRoute } from "../lib/router.js";
import { Store, useStore } from "../lib/store.js";
import { html, useId, useLayoutEffect, useRef, useState } from "../lib/ui.js";
import { Button, IconButton, Notice } from "./basics.js";

const TOAST_MS = 6000;

const opened = new Store(null);
const toast = new Store(null);

export const closeDialog = () => opened.set(null);
// With a key of its own, no dialog inherits the state of the one before.
export const openDialog = (Component, props) =>
  opened.set(html`<${Component} key=${Symbol()} ...${props} />`);
addEventListener("hashchange", closeDialog);

export function announce(text, tone = "good") {
  const note = { text, tone };
  toast.set(note);
  setTimeout(() => toast.value === note && toast.set(null), TOAST_MS);
}

export function Overlays() {
  const note = useStore(toast);
  return html`
    ${useStore(opened)}
    <div class="toast" aria-live="polite">
      ${note && html`<${Notice} tone=${note.tone}>${note.text}<//>`}
    </div>`;
}

/** Runs an action for a form, and keeps whether it is under way and how it failed. */
export function useAction(action) {
  const [{ isBusy, error }, setState] = useState({});
  async function run(event) {
    event?.preventDefault();
    if (isBusy) return;
    setState({ isBusy: true });
    try {
      await action();
      setState({});
    } catch (failure) {
      setState({ error: failure });
    }
  }
  return { run, isBusy, error };
}

/** `onSubmit` gives the note to show. If it throws, the dialog stays and says why. */
export function Dialog({ title, verb, onSubmit, isDangerous, isReady = true, children }) {
  const element = useRef();
  const heading = useId();
  const own = useRef(opened.value).current;
  const close = () => opened.value === own && closeDialog();
  const { run, isBusy, error } = useAction(async () => {
    try {
      announce(await onSubmit());
      close();
    } catch (failure) {
      if (opened.value === own) throw failure;
      announce(failure.message, "error"); // It was closed meanwhile.
    }
  });
  useLayoutEffect(() => {
    const dialog = element.current;
    dialog.showModal();
    // Enter must never destroy anything by habit.
    dialog.querySelector(".body :is(input, select, textarea), .cancel").focus();
    return () => dialog.close(); // Which gives the focus back.
  }, []);
  return html`
    <dialog ref=${element} aria-labelledby=${heading} onClose=${close}>
      <form onSubmit=${run}>
        <header>
          <h2 id=${heading} class="name">${title}</h2>
          <${IconButton} icon="close" label=${t("Close")} onClick=${close} />
        </header>
        <div class="body">${children}</div>
        ${error && html`<${Notice} tone="error"><span class="name">${error.message}</span><//>`}
        <footer>
          <${Button} tone="cancel" onClick=${close}>${t("Cancel")}<//>
          <${Button} type="submit" tone=${isDangerous ? "danger filled" : "filled"}
            disabled=${!isReady} aria-busy=${isBusy}>${verb}<//>
        </footer>
      </form>
    </dialog>`;
}

const Question = ({ text, ...rest }) =>
  html`<${Dialog} isDangerous ...${rest}><p class="name">${text}</p><//>`;

/** Takes the dialog's `title`, `verb` and `onSubmit`, and the `text` that says what will happen. */
export const askFirst = (props) => openDialog(Question, props);

/** Opens `form` for the virtual host that the list shows, unless its props say otherwise. */
export function NewButton({ form, tone = "filled", children, ...props }) {
  const { vhost } = useRoute().query;
  return html`<${Button} icon="add" tone=${tone} onClick=${() => openDialog(form, { vhost, ...props })}>
    ${children}<//>`;
}

export const Loss = ({ count }) => html`
  <${Notice} tone=${count ? "warning" : "info"}>
    ${
      count
        ? t("{count} {count|message|messages} will be lost. This cannot be undone.", { count })
        : t("It holds no message that would be lost.")
    }
  <//>`;
