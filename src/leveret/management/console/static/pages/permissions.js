import { EditPermission, permissionList, revokePermission } from "../forms/permission.js";
import { path } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { useRoute } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Empty, Page, Tabs } from "../parts/basics.js";
import { NewButton, openDialog } from "../parts/dialog.js";
import { exchangeLink, userLink, vhostLink } from "../parts/links.js";
import { List } from "../parts/list.js";
import { actionsColumn } from "../parts/table.js";
import { code } from "../parts/values.js";

const right = (title, name) => ({
  title,
  sort: name,
  cell: (row) => (row[name] ? code(row[name]) : html`<span class="faint">${t("Nothing")}</span>`),
});

const columnsOf = (given, isTopic) => [
  !given.user && { title: t("User"), sort: "user", cell: (row) => userLink(row.user) },
  !given.vhost && { title: t("Virtual host"), sort: "vhost", cell: (row) => vhostLink(row.vhost) },
  isTopic
    ? {
        title: t("Exchange"),
        sort: "exchange",
        cell: (row) => exchangeLink(row.vhost, row.exchange),
      }
    : right(t("Configure"), "configure"),
  right(t("Write"), "write"),
  right(t("Read"), "read"),
  actionsColumn((row) => [
    [t("Edit…"), () => openDialog(EditPermission, { given: row, isTopic })],
    [t("Revoke…"), () => revokePermission(row, isTopic)],
  ]),
];

const emptyOf = (isTopic) =>
  isTopic
    ? html`<p class="faint">${t("No topic permissions, so every routing key is allowed.")}</p>`
    : html`<${Empty} icon="permissions" title=${t("No permissions")}>
        ${t("A user can enter a virtual host only with a permission in it.")}<//>`;

const grant = (given, isTopic, tone) => html`
  <${NewButton} tone=${tone} form=${EditPermission} given=${given} isTopic=${isTopic}>
    ${isTopic ? t("Set a topic permission") : t("Set a permission")}<//>`;

/** The permissions and topic permissions of the user or virtual host `given`, at `source`. */
export const PermissionsOf = ({ source, given }) =>
  [false, true].map(
    (isTopic) => html`
    <${List} title=${isTopic ? t("Topic permissions") : t("Permissions")} prefix=${isTopic ? "topic_" : ""}
      source="${source}/${permissionList(isTopic)}" columns=${columnsOf(given, isTopic)}
      empty=${emptyOf(isTopic)} actions=${grant(given, isTopic, "small")} />`,
  );

export function Permissions({ tab }) {
  const isTopic = tab === "topic";
  const list = permissionList(isTopic);
  const { vhost } = useRoute().query;
  return html`
    <${Page} title=${t("Permissions")} actions=${grant({ vhost }, isTopic)}>
      <${Tabs} base=${["permissions"]} query=${{ vhost }} current=${tab}
        tabs=${[
          ["", t("Permissions")],
          ["topic", t("Topic permissions")],
        ]} />
      <${List} source=${(name) => (name ? path`vhosts/${name}/${list}` : list)}
        columns=${columnsOf({}, isTopic)} empty=${emptyOf(isTopic)} />
    <//>`;
}
