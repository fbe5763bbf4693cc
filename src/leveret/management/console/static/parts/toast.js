// Toasts: brief messages that report what was done.
import { Store, useStore } from "../lib/store.js";
import { html } from "../lib/ui.js";
import { Notice } from "./basics.js";

const SHOWN_MS = { good: 6000, info: 6000, warning: 15_000, error: 15_000 };

export const latestNote = new Store(null);

export function announce(text, tone = "good") {
  const note = { text, tone };
  latestNote.set(note);
  setTimeout(() => latestNote.value === note && latestNote.set(null), SHOWN_MS[tone]);
}

export function Toast() {
  const note = useStore(latestNote);
  return html`
    <div class="toast" aria-live="polite">
      ${note && html`<${Notice} tone=${note.tone}>${note.text}<//>`}
    </div>`;
}
