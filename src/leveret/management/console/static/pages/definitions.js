import { askToImport } from "../forms/import.js";
import { send, within } from "../lib/api.js";
import { saveFile } from "../lib/bytes.js";
import { useAction } from "../lib/form.js";
import { t } from "../lib/i18n.js";
import { fieldError } from "../lib/refusals.js";
import { html, useState } from "../lib/ui.js";
import { useVhostNames } from "../lib/user.js";
import { Button, Card, Notice, Page } from "../parts/basics.js";
import { FileField, SelectField } from "../parts/fields.js";

const SCOPE_CODES = ["several_vhosts", "needs_vhost"];

function Scope(props) {
  const options = [["", t("The whole broker")], ...(useVhostNames() ?? [])];
  return html`<${SelectField} label=${t("Scope")} options=${options} ...${props} />`;
}

function Export() {
  const [vhost, setVhost] = useState("");
  const { props, isBusy, error } = useAction(async () => {
    const response = await send("GET", within("definitions", vhost));
    saveFile(`definitions-${new Date().toISOString().slice(0, 10)}.json`, await response.blob());
  });
  return html`
    <${Card} title=${t("Export")}>
      <form class="stack" ...${props}>
        <p>${t("Everything but messages, in RabbitMQ's format. The file holds password hashes and shovels' passwords: keep it safe.")}</p>
        <${Scope} value=${vhost} onChange=${setVhost} />
        ${error && html`<${Notice} tone="error">${error.message}<//>`}
        <div><${Button} type="submit" tone="filled" aria-busy=${isBusy}>${t("Download")}<//></div>
      </form>
    <//>`;
}

function Import() {
  const [vhost, setVhost] = useState("");
  const { props, isBusy } = useAction(async (form) => {
    const input = form.querySelector("[type=file]");
    try {
      await askToImport(input.files[0], vhost);
    } catch (failure) {
      if (SCOPE_CODES.includes(failure.code)) throw fieldError("scope", failure.message);
      const { name } = input.files[0];
      input.value = ""; // A browser keeps a chosen file as it was, so a mended one must be chosen anew.
      throw fieldError(
        "file",
        t("“{name}” cannot be imported. {problem}", { name, problem: failure.message }),
      );
    }
  });
  return html`
    <${Card} title=${t("Import")}>
      <form class="stack" ...${props}>
        <p>${t("A file from Leveret or RabbitMQ. It is checked whole first, and an invalid one changes nothing.")}</p>
        <${Scope} name="scope" value=${vhost} onChange=${setVhost} />
        <${FileField} required name="file" accept=".json,application/json" label=${t("Definitions file")} />
        <div><${Button} type="submit" aria-busy=${isBusy}>${t("Import…")}<//></div>
      </form>
    <//>`;
}

export const Definitions = () => html`
  <${Page} title=${t("Definitions")}><div class="columns"><${Export} /><${Import} /></div><//>`;
