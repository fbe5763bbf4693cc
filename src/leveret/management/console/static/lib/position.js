// Remembers the scroll position and the focused link of each entry in the browser's history.
// The browser's own restoration comes too early, while the page is still loading its data.

const USER_INPUT = ["wheel", "touchstart", "pointerdown", "keydown"];

const positions = new Map();
let entry = identify();
let restoring = new AbortController();

history.scrollRestoration = "manual";
if (history.state.position) positions.set(entry, history.state.position);
addEventListener("beforeunload", () => history.replaceState({ entry, position: position() }, ""));

function identify() {
  if (!history.state) history.replaceState({ entry: Math.random() }, "");
  return history.state.entry;
}

const position = () => ({
  top: scrollY,
  link: document.activeElement?.closest("main a")?.getAttribute("href"),
});

/**
 * Saves the position in the history entry that is being left, and gives the new entry's id. Call it
 * after the address has changed, and before the page does.
 */
export function noteArrival() {
  const arrived = identify();
  if (arrived !== entry) positions.set(entry, position());
  entry = arrived;
  return entry;
}

/** Returns to where the user was in this entry, as the page fills. False if the entry is new. */
export function restorePosition() {
  restoring.abort();
  const { top, link } = positions.get(entry) ?? {};
  if (top === undefined) return false;
  const { signal } = (restoring = new AbortController());
  for (const name of USER_INPUT) addEventListener(name, () => restoring.abort(), { signal });
  const changes = new MutationObserver(attempt);
  changes.observe(document.body, {
    childList: true,
    subtree: true,
    attributeFilter: ["aria-busy"],
  });
  signal.addEventListener("abort", () => changes.disconnect());
  function attempt() {
    scrollTo(0, top);
    if (document.querySelector("main :is(.loading, [aria-busy=true])")) return;
    const links = [...document.querySelectorAll("main a")];
    links.find((each) => each.getAttribute("href") === link)?.focus({ preventScroll: true });
    restoring.abort();
  }
  attempt();
  return true;
}
