// The box, on every page, that searches for a message.
import { t } from "../lib/i18n.js";
import { go, href, useRoute } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Icon } from "./icon.js";

const PAGES_IN_A_VHOST = ["queues", "exchanges", "vhosts"];

export function FindBox() {
  const { segments, query } = useRoute();
  function submit(event) {
    event.preventDefault();
    const input = event.currentTarget.querySelector("input");
    const vhost = (PAGES_IN_A_VHOST.includes(segments[0]) && segments[1]) || query.vhost;
    go(href(["find"], { vhost, q: input.value.trim() }));
    input.value = "";
  }
  return html`
    <form class="search find-box" role="search" onSubmit=${submit}>
      <${Icon} name="search" />
      <input aria-label=${t("Find a message")} placeholder=${t("Find a message")} enterkeyhint="search"
        spellcheck=${false} autocomplete="off" />
    </form>`;
}
