// Granting and revoking permissions, and topic permissions.
import { change, path } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { html } from "../lib/ui.js";
import { askFirst, Dialog } from "../parts/dialog.js";
import { NameField, TextField, useForm, VhostField } from "../parts/fields.js";

const RIGHTS = [
  ["configure", t("Configure"), t("The queues and exchanges that they may declare and delete.")],
  [
    "write",
    t("Write"),
    t("The exchanges that they may publish to, and the destinations that they may bind."),
  ],
  [
    "read",
    t("Read"),
    t("The queues that they may consume and purge, and the exchanges that they may bind from."),
  ],
];
const TOPIC_RIGHTS = [
  ["write", t("Write"), t("The routing keys that they may publish with.")],
  ["read", t("Read"), t("The keys that they may bind with.")],
];

export const permissionList = (isTopic) => (isTopic ? "topic-permissions" : "permissions");
const permissionPath = ({ vhost, user }, isTopic) =>
  path`${permissionList(isTopic)}/${vhost}/${user}`;

export function EditPermission({ given, isTopic }) {
  const [form, field] = useForm({
    user: "",
    exchange: "amq.topic",
    configure: ".*",
    write: ".*",
    read: ".*",
    ...given,
  });
  const disabled = "read" in given;
  async function save() {
    const { exchange, configure, write, read } = form;
    const body = isTopic ? { exchange, write, read } : { configure, write, read };
    await change("PUT", permissionPath(form, isTopic), body);
    return t("The permission of “{user}” was saved.", form);
  }
  return html`
    <${Dialog} title=${isTopic ? t("Set a topic permission") : t("Set a permission")}
      verb=${t("Save permission")} onSubmit=${save}>
      <div class="beside">
        <${NameField} required disabled=${disabled} source="users" label=${t("User")} ...${field("user")} />
        <${VhostField} disabled=${disabled} ...${field("vhost")} />
      </div>
      ${
        isTopic &&
        html`<${NameField} required disabled=${disabled} label=${t("Exchange")}
        source=${form.vhost && path`exchanges/${form.vhost}`} ...${field("exchange")} />`
      }
      ${(isTopic ? TOPIC_RIGHTS : RIGHTS).map(
        ([name, label, help]) => html`
        <${TextField} label=${label} help=${help} ...${field(name)} />`,
      )}
      <small>${t("Each is a regular expression: .* allows everything, and an empty one nothing.")}</small>
    <//>`;
}

export const revokePermission = (permission, isTopic) =>
  askFirst({
    title: t("Revoke this permission?"),
    text: isTopic
      ? t("“{user}” will again be able to use any routing key with “{exchange}”.", permission)
      : t(
          "“{user}” will be shut out of “{vhost}”, and their consumers there will stop.",
          permission,
        ),
    verb: t("Revoke"),
    async onSubmit() {
      const exchange = isTopic ? path`/${permission.exchange}` : "";
      await change("DELETE", permissionPath(permission, isTopic) + exchange);
      return t("The permission was revoked.");
    },
  });
