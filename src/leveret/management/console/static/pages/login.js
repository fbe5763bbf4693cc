import { hasSessionExpired, logIn } from "../lib/api.js";
import { useAction, useForm } from "../lib/form.js";
import { t } from "../lib/i18n.js";
import { useStore } from "../lib/store.js";
import { html, useLayoutEffect, useRef, useState } from "../lib/ui.js";
import { Button, Notice } from "../parts/basics.js";
import { TextField } from "../parts/fields.js";
import { Preferences } from "../parts/preferences.js";
import { latestNote } from "../parts/toast.js";

function explain(error, name) {
  if (error.status === 403) {
    return t(
      "The broker refuses browsers under this address. Open it by IP address or as localhost, or add “{host}” to the setting http_host_names.",
      { host: location.hostname },
    );
  }
  if (error.status !== 401) return error.message;
  if (error.error === "not_authorised")
    return t("This user has no tag that allows the console, such as management.");
  const hint =
    name === "guest"
      ? ` ${t("By default, guest can log in only from the broker's own machine.")}`
      : "";
  return t("The name or the password is wrong.") + hint;
}

export function Login() {
  const [form, field] = useForm({ name: "", password: "" });
  const { props, isBusy, error } = useAction(() => logIn(form.name, form.password));
  const hasExpired = useStore(hasSessionExpired);
  // Show the result of the last action, such as an import, since that may have ended the session.
  const latest = useStore(latestNote);
  const [note, setNote] = useState();
  useLayoutEffect(() => setNote(latest ?? note), [latest]);
  const element = useRef();
  useLayoutEffect(() => {
    document.title = `${t("Log in")} · Leveret`;
    element.current.querySelector("input").focus();
  }, []);
  return html`
    <main class="login">
      <form class="card" ref=${element} ...${props}>
        <h1 class="brand"><img src="static/icon.svg" alt="" />Leveret</h1>
        ${hasExpired && note && html`<${Notice} tone=${note.tone}>${note.text}<//>`}
        ${hasExpired && !error && html`<${Notice}>${t("Your session has ended. Log in again to go on.")}<//>`}
        <${TextField} required autocomplete="username" label=${t("User name")} ...${field("name")} />
        <${TextField} required type="password" autocomplete="current-password" label=${t("Password")}
          ...${field("password")} />
        ${error && html`<${Notice} tone="error">${explain(error, form.name)}<//>`}
        <${Button} type="submit" tone="filled" aria-busy=${isBusy}>${t("Log in")}<//>
      </form>
      <${Preferences} />
    </main>`;
}
