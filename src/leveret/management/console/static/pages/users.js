import { Limits, USER_LIMITS } from "../forms/limits.js";
import { DeleteUser, EditUser } from "../forms/user.js";
import { path } from "../lib/api.js";
import { yesOrNo } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Button, Empty, Features, Loaded, Page } from "../parts/basics.js";
import { NewButton, openDialog } from "../parts/dialog.js";
import { userLink } from "../parts/links.js";
import { List } from "../parts/list.js";
import { Pairs } from "../parts/values.js";
import { PermissionsOf } from "./permissions.js";

const COLUMNS = [
  { title: t("Name"), sort: "name", cell: (user) => userLink(user.name) },
  { title: t("Tags"), sort: "tags", cell: (user) => html`<${Features} titles=${user.tags} />` },
  { title: t("Has a password"), cell: (user) => yesOrNo(user.password_hash), isMinor: true },
  { title: t("Limits"), cell: (user) => html`<${Pairs} table=${user.limits} />`, isMinor: true },
];

export const Users = () => html`
  <${Page} title=${t("Users")} actions=${html`<${NewButton} form=${EditUser}>${t("New user")}<//>`}>
    <${List} source="users" columns=${COLUMNS}
      empty=${html`<${Empty} icon="users" title=${t("No users")} />`} />
  <//>`;

export function User({ name }) {
  const source = path`users/${name}`;
  const answer = useApi(source, { columns: "name,tags" });
  const user = answer.data;
  const actions =
    user &&
    html`
    <${Button} onClick=${() => openDialog(EditUser, { user })}>${t("Edit…")}<//>
    <${Button} tone="danger" onClick=${() => openDialog(DeleteUser, { user })}>${t("Delete…")}<//>`;
  return html`
    <${Page} title=${name} parent=${[href(["users"]), t("Users")]} actions=${actions}
      summary=${user && html`<${Features} titles=${user.tags} />`}>
      <${Loaded} answer=${answer}>${() => html`
        <${PermissionsOf} source=${source} given=${{ user: name }} />
        <${Limits} source=${path`user-limits/${name}`} names=${USER_LIMITS} />`}
      <//>
    <//>`;
}
