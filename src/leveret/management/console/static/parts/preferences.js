// The theme and the language, which follow the browser unless chosen.
import { chosenLanguage, language, LANGUAGES, t } from "../lib/i18n.js";
import { SavedStore, useStore } from "../lib/store.js";
import { html } from "../lib/ui.js";
import { Select } from "./fields.js";

const THEMES = [
  ["", t("Auto theme")],
  ["light", t("Light")],
  ["dark", t("Dark")],
];

export const theme = new SavedStore("theme");
const applyTheme = () => (document.documentElement.dataset.theme = theme.value);
theme.watchers.add(applyTheme);
applyTheme();

export const Preferences = () => html`
  <div class="preferences">
    <${Select} aria-label=${t("Theme")} value=${useStore(theme)} options=${THEMES}
      onChange=${(name) => theme.set(name)} />
    <${Select} aria-label=${t("Language")} value=${language} options=${Object.entries(LANGUAGES)}
      onChange=${(name) => chosenLanguage.set(name)} />
  </div>`;
