// How wide the window is. The widths are those at which the style sheets change the layout.
import { Store } from "./store.js";

function following(query) {
  const media = matchMedia(query);
  const store = new Store(media.matches);
  media.addEventListener("change", () => store.set(media.matches));
  return store;
}

export const isMenuFolded = following("(max-width: 860px)");
export const isNarrow = following("(max-width: 720px)");
