// One modal dialog at a time.
import { session } from "../lib/api.js";
import { fault, useAction } from "../lib/form.js";
import { t } from "../lib/i18n.js";
import { useRoute } from "../lib/router.js";
import { Store, useStore } from "../lib/store.js";
import { html, useEffect, useId, useLayoutEffect, useRef } from "../lib/ui.js";
import { useUser } from "../lib/user.js";
import { Button, IconButton, Notice } from "./basics.js";
import { announce, latestNote, Toast } from "./toast.js";

const opened = new Store(null);
// The form that a session's end has closed, until the next login.
let interrupted = null;

export const closeDialog = () => opened.set(null);
// With a key of its own, no dialog inherits the state of the one before.
export function openDialog(Component, props) {
  latestNote.set(null);
  opened.set({ Component, props: { key: Symbol(), ...props } });
}
addEventListener("hashchange", () => {
  interrupted = null;
  closeDialog();
});

export function Overlays() {
  const dialog = useStore(opened);
  const { name } = useUser();
  useEffect(() => {
    if (!name || !interrupted) return;
    const { user, Component, props } = interrupted;
    interrupted = null;
    if (user === name) openDialog(Component, props);
  }, [name]);
  return html`${dialog && html`<${dialog.Component} ...${dialog.props} />`}<${Toast} />`;
}

const Restored = ({ draft }) => html`
  <${Notice} action=${html`<${Button} tone="small" onClick=${draft.startOver}>${t("Start over")}<//>`}>
    ${t("What you had typed was kept.")}
  <//>`;

// A double click or a held Enter must not confirm a warning that its first press brought up.
const ignoreRepeat = (event) =>
  (event.detail > 1 || (event.repeat && event.key === "Enter")) && event.preventDefault();

/**
 * A modal form. `onSubmit` gives the message to show afterwards: a text, or a text and its tone. If
 * it throws, the dialog stays and says why. `obstacle` is an error that is known beforehand, and
 * `pinned` a notice that does not scroll away. Only Cancel and success discard the `draft`.
 */
export function Dialog({ title, verb, onSubmit, isDangerous, isReady = true, ...more }) {
  const { draft, obstacle, pinned, children } = more;
  const element = useRef();
  const heading = useId();
  const own = useRef(opened.value).current;
  const user = useRef(useUser().name).current;
  const close = () => opened.value === own && closeDialog();
  function finish() {
    draft?.discard();
    close();
  }
  function putAside() {
    if (opened.value === own && draft?.isKept()) {
      announce(t("What you typed is kept until you open this form again."), "info");
    }
    close();
  }
  const { props, isBusy, error } = useAction(async () => {
    try {
      announce(...[await onSubmit()].flat());
      finish();
    } catch (failure) {
      if (opened.value === own && session.value) throw failure;
      const isLoggedOut = failure.status === 401 && !session.value;
      const text = isLoggedOut ? t("The last change was not made.") : failure.message;
      announce(text, "error"); // The dialog was closed meanwhile.
    }
  });
  useLayoutEffect(() => {
    const dialog = element.current;
    const token = session.value;
    dialog.showModal();
    // A habitual Enter must not confirm a destructive action.
    dialog.querySelector(".body :is(input, select, textarea):enabled, .cancel").focus();
    return () => {
      if (draft?.isKept() && session.value !== token) {
        interrupted = { ...own, user };
        announce(t("What you typed is kept until you open this form again."), "info");
      }
      fault.set(null);
      dialog.close(); // This restores the focus.
    };
  }, []);
  const problem = error ?? obstacle;
  return html`
    <dialog ref=${element} aria-labelledby=${heading} onClose=${putAside}>
      <form ...${props} onKeyDown=${(event) => event.target.matches("textarea") || ignoreRepeat(event)}>
        <header>
          <h2 id=${heading} class="name">${title}</h2>
          <${IconButton} icon="close" label=${t("Close")} onClick=${putAside} />
        </header>
        <div class="body">${draft?.isRestored && html`<${Restored} draft=${draft} />`}${children}</div>
        ${pinned}
        ${problem && html`<${Notice} tone="error"><span class="name">${problem.message}</span><//>`}
        <footer>
          <${Button} tone="cancel" onClick=${finish}>${t("Cancel")}<//>
          <${Button} type="submit" tone=${isDangerous ? "danger filled" : "filled"}
            disabled=${!isReady} aria-busy=${isBusy} onClick=${ignoreRepeat}>${verb}<//>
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
