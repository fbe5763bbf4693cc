// Granting and revoking permissions, and topic permissions.
import { ask, change, path } from "../lib/api.js";
import { joined, useDraft } from "../lib/form.js";
import { t } from "../lib/i18n.js";
import { useStored } from "../lib/stored.js";
import { html } from "../lib/ui.js";
import { Button, Notice } from "../parts/basics.js";
import { askFirst, Dialog, openDialog } from "../parts/dialog.js";
import { NameField, TextField, VhostField } from "../parts/fields.js";
import { Removal } from "../parts/impact.js";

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

/** Reads the permission that the form would replace. It is null if there is none. */
function usePermission({ vhost, user, exchange }, isTopic) {
  const isIt = (each) => each.user === user && (!isTopic || each.exchange === exchange);
  async function exists(signal) {
    const list = path`vhosts/${vhost}/${permissionList(isTopic)}`;
    return (await ask("GET", list, { query: { search: user }, signal })).some(isIt);
  }
  const target = vhost && user && permissionPath({ vhost, user }, isTopic);
  const stored = useStored(target, { key: `${target} ${exchange}`, exists });
  return { ...stored, value: stored.value && ([stored.value].flat().find(isIt) ?? null) };
}

export function EditPermission({ given, isTopic }) {
  const isFixed = "read" in given;
  const { vhost, user = "", exchange = "amq.topic" } = given;
  const subject = [permissionList(isTopic), vhost, user, exchange];
  const [who, whoField, whoDraft] = useDraft(["who", ...subject], { vhost, user, exchange });
  const stored = usePermission(who, isTopic);
  const rights = isTopic ? TOPIC_RIGHTS : RIGHTS;
  // The form starts from the user's present rights. No topic permission means that all is allowed.
  const now = (name) => (stored.value === null ? (isTopic ? ".*" : "") : stored.value?.[name]);
  const each = (valueOf) => Object.fromEntries(rights.map(([name]) => [name, valueOf(name)]));
  const [form, field, draft] = useDraft(subject, each(now));
  async function save() {
    const body = {
      ...each((name) => form[name] ?? ""),
      ...(isTopic && { exchange: who.exchange }),
    };
    await stored.save((headers) => change("PUT", permissionPath(who, isTopic), body, { headers }));
    return t("The permission of “{user}” was saved.", who);
  }
  const allowAll = () => rights.forEach(([name]) => field(name).onChange(".*"));
  return html`
    <${Dialog} title=${isTopic ? t("Set a topic permission") : t("Set a permission")} verb=${t("Save permission")}
      draft=${joined(whoDraft, draft)} isReady=${stored.isReady} obstacle=${stored.error} onSubmit=${save}>
      <div class="beside">
        <${NameField} required disabled=${isFixed} source="users" kind="user" label=${t("User")} ...${whoField("user")} />
        <${VhostField} disabled=${isFixed} ...${whoField("vhost")} />
      </div>
      ${
        isTopic &&
        html`<${NameField} required disabled=${isFixed} kind="exchange" label=${t("Exchange")}
        source=${who.vhost && path`exchanges/${who.vhost}`} ...${whoField("exchange")} />`
      }
      ${
        stored.value &&
        !isFixed &&
        html`<${Notice}>${t("“{user}” has this permission in “{vhost}” already. Saving replaces it.", who)}<//>`
      }
      ${rights.map(
        ([name, label, help]) => html`
        <${TextField} label=${label} help=${help} placeholder=${form[name] === "" ? t("Nothing") : ""} ...${field(name)} />`,
      )}
      <small>${t("Each is a regular expression: .* allows everything, and an empty one nothing.")}</small>
      <div><${Button} tone="small" onClick=${allowAll}>${t("Allow everything")}<//></div>
    <//>`;
}

const Revoke = ({ permission }) => html`
  <${Removal} isQuiet target=${permissionPath(permission)} own="permissions" verb=${t("Revoke")}
    title=${t("Revoke this permission?")} done=${t("The permission was revoked.")}>
    <p class="name">${t("“{user}” will be shut out of “{vhost}”, and their consumers there will stop.", permission)}</p>
  <//>`;

export function revokePermission(permission, isTopic) {
  if (!isTopic) return openDialog(Revoke, { permission });
  askFirst({
    title: t("Revoke this permission?"),
    text: t("“{user}” will again be able to use any routing key with “{exchange}”.", permission),
    verb: t("Revoke"),
    async onSubmit() {
      await change("DELETE", permissionPath(permission, true) + path`/${permission.exchange}`);
      return t("The permission was revoked.");
    },
  });
}
