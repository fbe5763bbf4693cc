import { change, send, within } from "../lib/api.js";
import { saveFile } from "../lib/bytes.js";
import { t } from "../lib/i18n.js";
import { html, useState } from "../lib/ui.js";
import { useVhostNames } from "../lib/user.js";
import { Button, Card, Facts, Notice, Page } from "../parts/basics.js";
import { Dialog, openDialog, useAction } from "../parts/dialog.js";
import { SelectField } from "../parts/fields.js";

const CONTENTS = {
  vhosts: t("Virtual hosts"),
  users: t("Users"),
  permissions: t("Permissions"),
  policies: t("Policies"),
  parameters: t("Parameters"),
  exchanges: t("Exchanges"),
  queues: t("Queues"),
  bindings: t("Bindings"),
};

function Scope(props) {
  const options = [["", t("The whole broker")], ...(useVhostNames() ?? [])];
  return html`<${SelectField} label=${t("Scope")} options=${options} ...${props} />`;
}

function Export() {
  const [vhost, setVhost] = useState("");
  const { run, isBusy, error } = useAction(async () => {
    const response = await send("GET", within("definitions", vhost));
    saveFile(`definitions-${new Date().toISOString().slice(0, 10)}.json`, await response.blob());
  });
  return html`
    <${Card} title=${t("Export")}>
      <form class="stack" onSubmit=${run}>
        <p>${t("Everything but messages, in RabbitMQ's format. The file holds password hashes and shovels' passwords: keep it safe.")}</p>
        <${Scope} value=${vhost} onChange=${setVhost} />
        ${error && html`<${Notice} tone="error">${error.message}<//>`}
        <div><${Button} type="submit" tone="filled" aria-busy=${isBusy}>${t("Download")}<//></div>
      </form>
    <//>`;
}

function ConfirmImport({ file, vhost, facts }) {
  async function upload() {
    await change("POST", within("definitions", vhost), file);
    return t("“{name}” was imported.", { name: file.name });
  }
  return html`
    <${Dialog} title=${t("Import “{name}”?", { name: file.name })} verb=${t("Import")} onSubmit=${upload}>
      <${Facts} facts=${facts} />
      <${Notice} tone="warning">
        ${t("Users, permissions and policies of the same names are overwritten. Queues and exchanges that exist stay as they are, and nothing is deleted.")}
      <//>
    <//>`;
}

async function contentsOf(file) {
  try {
    const lists = JSON.parse(await file.text());
    return Object.entries(CONTENTS).map(([name, title]) => [title, lists[name]?.length || ""]);
  } catch {
    return []; // The broker reads more than strict JSON, and says where a fault is.
  }
}

function Import() {
  const [vhost, setVhost] = useState("");
  const [file, setFile] = useState();
  const { run, isBusy, error } = useAction(async () => {
    openDialog(ConfirmImport, { file, vhost, facts: await contentsOf(file) });
  });
  return html`
    <${Card} title=${t("Import")}>
      <form class="stack" onSubmit=${run}>
        <p>${t("A file from Leveret or RabbitMQ. It is checked whole first, and an invalid one changes nothing.")}</p>
        <${Scope} value=${vhost} onChange=${setVhost} />
        <input required type="file" accept=".json,application/json" aria-label=${t("Definitions file")}
          onChange=${(event) => setFile(event.target.files[0])} />
        ${error && html`<${Notice} tone="error">${error.message}<//>`}
        <div><${Button} type="submit" aria-busy=${isBusy}>${t("Import…")}<//></div>
      </form>
    <//>`;
}

export const Definitions = () => html`
  <${Page} title=${t("Definitions")}><div class="columns"><${Export} /><${Import} /></div><//>`;
