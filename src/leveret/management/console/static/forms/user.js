// Creating, changing and deleting a user.
import { change, path } from "../lib/api.js";
import { useDraft, useForm } from "../lib/form.js";
import { t } from "../lib/i18n.js";
import { fieldError } from "../lib/refusals.js";
import { go, href } from "../lib/router.js";
import { useStored } from "../lib/stored.js";
import { html } from "../lib/ui.js";
import { useUser } from "../lib/user.js";
import { Notice } from "../parts/basics.js";
import { Dialog } from "../parts/dialog.js";
import { CheckField, NameField, TextField } from "../parts/fields.js";
import { Removal } from "../parts/impact.js";

const TAGS = new Map([
  ["management", t("May use this console, for their own virtual hosts.")],
  ["policymaker", t("Also sets policies and shovels there.")],
  ["monitoring", t("Also sees every connection, and the nodes.")],
  ["administrator", t("Manages users, virtual hosts and everything else.")],
  ["impersonator", t("May publish with another user's user_id.")],
]);

export function EditUser({ user }) {
  const stored = useStored(user && path`users/${user.name}`);
  const { name = "", tags = [], password_hash, hashing_algorithm } = stored.value ?? user ?? {};
  const offered = [...new Set([...TAGS.keys(), ...tags])];
  // Each tag is a value of its own, so that an edit of one does not bring back another.
  const ticks = Object.fromEntries(offered.map((tag) => [`tags.${tag}`, tags.includes(tag)]));
  const [form, field, draft] = useDraft(["user", user?.name], { name, ...ticks });
  const [{ password, again }, secretField] = useForm({ password: "", again: "" });
  const isSelf = useUser().name === user?.name;
  async function save() {
    if (password !== again) throw fieldError("again", t("The two passwords differ."));
    const secret =
      user && !password ? { password_hash, hashing_algorithm } : { password: password || null };
    const body = { ...secret, tags: offered.filter((tag) => form[`tags.${tag}`]) };
    const put = (headers) => change("PUT", path`users/${form.name}`, body, { headers });
    await stored.save(put, form.name);
    if (!user) go(href(["users", form.name]));
    return isSelf && password
      ? t("Your password was changed.")
      : t("The user “{name}” was saved.", form);
  }
  const help = user
    ? t("Leave it empty to keep the present one.")
    : t("Without one, the user cannot log in by password.");
  return html`
    <${Dialog} title=${user ? t("Edit “{name}”", user) : t("New user")} verb=${t("Save user")}
      draft=${draft} isReady=${stored.isReady} obstacle=${stored.error} onSubmit=${save}>
      ${!user && html`<${NameField} required label=${t("Name")} ...${field("name")} />`}
      <div class="beside">
        <${TextField} type="password" autocomplete="new-password" label=${t("Password")} help=${help}
          ...${secretField("password")} />
        <${TextField} type="password" autocomplete="new-password" label=${t("Repeat it")} ...${secretField("again")} />
      </div>
      <fieldset>
        <legend>${t("Tags")}</legend>
        ${offered.map(
          (tag) =>
            html`<${CheckField} key=${tag} label=${tag} help=${TAGS.get(tag)} ...${field(`tags.${tag}`)} />`,
        )}
      </fieldset>
      ${
        isSelf &&
        (password || !form["tags.administrator"]) &&
        html`<${Notice} tone="warning">${t("This is your own user: the change applies to you at once.")}<//>`
      }
    <//>`;
}

export const DeleteUser = ({ user }) => html`
  <${Removal} isQuiet target=${path`users/${user.name}`} title=${t("Delete the user “{name}”?", user)}
    verb=${t("Delete user")} done=${t("The user “{name}” was deleted.", user)} leadsTo=${href(["users"])}>
    <p>${t("They can no longer log in, and their connections are closed.")}</p>
  <//>`;
