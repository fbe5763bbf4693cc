// Why the user cannot look into, or act on, a queue or an exchange.
import { t } from "../lib/i18n.js";
import { href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { useMayEnter } from "../lib/user.js";
import { Card, Empty, Forbidden, Notice } from "./basics.js";

/** Tells an administrator who has no permission in this virtual host that they can only look. */
export const NoPermission = ({ vhost }) =>
  !useMayEnter(vhost) &&
  html`
    <${Notice} action=${html`<a href=${href(["vhosts", vhost])}>${t("Permissions")}</a>`}>
      ${t("You have no permission in “{vhost}”, so you can look but not act.", { vhost })}
    <//>`;

export const NotReadable = ({ isExclusive }) => html`
  <${Card}><${Forbidden}>
    ${
      isExclusive
        ? t("Only its own connection may read an exclusive queue.")
        : t("Your permission does not let you read these messages.")
    }
  <//><//>`;

export const OutOfReach = () => html`
  <${Card}><${Empty} icon="warning" title=${t("Not known")}>
    ${t("No node that is in reach can tell. Its messages may well be there.")}
  <//><//>`;
