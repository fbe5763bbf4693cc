import { DeletePolicy, EditPolicy, policyList, TARGETS } from "../forms/policy.js";
import { within } from "../lib/api.js";
import { t, visible } from "../lib/i18n.js";
import { useRoute } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { useUser } from "../lib/user.js";
import { Empty, Page, Tabs } from "../parts/basics.js";
import { NewButton, openDialog } from "../parts/dialog.js";
import { List } from "../parts/list.js";
import { actionsColumn, figureColumn, VHOST_COLUMN } from "../parts/table.js";
import { code, Pairs } from "../parts/values.js";

const targetOf = (policy) => TARGETS.get(policy["apply-to"]) ?? policy["apply-to"];

export function Policies({ tab }) {
  const isOperators = tab === "operator";
  const user = useUser();
  const mayChange = isOperators ? user.administers : user.makesPolicies;
  const columns = [
    {
      title: t("Name"),
      sort: "name",
      cell: (policy) => html`<b class="name">${visible(policy.name)}</b>`,
    },
    VHOST_COLUMN,
    { title: t("Pattern"), sort: "pattern", cell: (policy) => code(policy.pattern) },
    { title: t("Applies to"), sort: "apply-to", cell: targetOf, isMinor: true },
    { title: t("Definition"), cell: (policy) => html`<${Pairs} table=${policy.definition} />` },
    figureColumn(t("Priority"), "priority", { isMinor: true }),
    mayChange &&
      actionsColumn((policy) => [
        [t("Edit…"), () => openDialog(EditPolicy, { policy, isOperators })],
        [t("Delete…"), () => openDialog(DeletePolicy, { policy, isOperators })],
      ]),
  ];
  const about = isOperators
    ? t("An operator policy applies on top of the others, and can only lower limits.")
    : t(
        "A policy sets arguments for every queue or exchange whose name matches, and can change while they run.",
      );
  return html`
    <${Page} title=${t("Policies")} actions=${
      mayChange &&
      html`
      <${NewButton} form=${EditPolicy} isOperators=${isOperators}>
        ${isOperators ? t("New operator policy") : t("New policy")}<//>`
    }>
      <${Tabs} base=${["policies"]} query=${{ vhost: useRoute().query.vhost }} current=${tab}
        tabs=${[["", t("Policies")], ["operator", t("Operator policies")]]} />
      <${List} source=${(vhost) => within(policyList(isOperators), vhost)} columns=${columns}
        empty=${html`<${Empty} icon="policies" title=${t("No policies")}>${about}<//>`} />
    <//>`;
}
