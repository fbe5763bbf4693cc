// Creating, changing and deleting a user.
import { change, get, path, requireNew } from "../lib/api.js";
import { t } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { go, href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { useUser } from "../lib/user.js";
import { Loaded, Notice } from "../parts/basics.js";
import { Dialog } from "../parts/dialog.js";
import { CheckField, TextField, useForm } from "../parts/fields.js";

const TAGS = new Map([
  ["management", t("May use this console, for their own virtual hosts.")],
  ["policymaker", t("Also sets policies and shovels there.")],
  ["monitoring", t("Also sees every connection, and the nodes.")],
  ["administrator", t("Manages users, virtual hosts and everything else.")],
  ["impersonator", t("May publish with another user's user_id.")],
]);

const OwnUser = () =>
  html`<${Notice} tone="warning">${t("This is your own user: the change applies to you at once.")}<//>`;

export function EditUser({ user }) {
  const [form, field] = useForm({ name: "", tags: [], ...user, password: "", again: "" });
  const isSelf = useUser().name === user?.name;
  const setTag = (tag, isOn) =>
    field("tags").onChange(isOn ? [...form.tags, tag] : form.tags.filter((other) => other !== tag));
  async function save() {
    if (form.password !== form.again) throw new Error(t("The two passwords differ."));
    const target = path`users/${form.name}`;
    if (!user) await requireNew("users", form.name);
    const secret =
      user && !form.password
        ? await get(target, { columns: "password_hash,hashing_algorithm" })
        : { password: form.password || null };
    await change("PUT", target, { ...secret, tags: form.tags });
    if (!user) go(href(["users", form.name]));
    return t("The user “{name}” was saved.", form);
  }
  const help = user
    ? t("Leave it empty to keep the present one.")
    : t("Without one, the user cannot log in by password.");
  return html`
    <${Dialog} title=${user ? t("Edit “{name}”", user) : t("New user")} verb=${t("Save user")} onSubmit=${save}>
      ${!user && html`<${TextField} required label=${t("Name")} ...${field("name")} />`}
      <div class="beside">
        <${TextField} type="password" autocomplete="new-password" label=${t("Password")} help=${help}
          ...${field("password")} />
        <${TextField} type="password" autocomplete="new-password" label=${t("Repeat it")} ...${field("again")} />
      </div>
      <fieldset>
        <legend>${t("Tags")}</legend>
        ${[...new Set([...TAGS.keys(), ...(user?.tags ?? [])])].map(
          (tag) => html`
          <${CheckField} label=${tag} help=${TAGS.get(tag)} value=${form.tags.includes(tag)}
            onChange=${(isOn) => setTag(tag, isOn)} />`,
        )}
      </fieldset>
      ${isSelf && (form.password || !form.tags.includes("administrator")) && html`<${OwnUser} />`}
    <//>`;
}

export function DeleteUser({ user }) {
  const connections = useApi(path`connections/username/${user.name}`, { page: 1, page_size: 1 });
  const isSelf = useUser().name === user.name;
  async function remove() {
    await change("DELETE", path`users/${user.name}`);
    go(href(["users"]));
    return t("The user “{name}” was deleted.", user);
  }
  return html`
    <${Dialog} isDangerous title=${t("Delete the user “{name}”?", user)} verb=${t("Delete user")}
      isReady=${Boolean(connections.data)} onSubmit=${remove}>
      <${Loaded} answer=${connections}>${({ total_count: count }) => html`
        <p>${t("Their permissions go too, and {count} {count|connection is|connections are} closed.", { count })}</p>`}
      <//>
      ${isSelf && html`<${OwnUser} />`}
    <//>`;
}
