// Keeps the keyboard's place in a table or a list whose rows move, come and go.
import { useLayoutEffect } from "../lib/ui.js";

/** Restores the focus, which a browser drops when a row moves. `body` is a ref of their parent. */
export function useRowFocus(body) {
  const focused = body.current?.contains(document.activeElement) && document.activeElement;
  const index = focused && [...body.current.children].findIndex((row) => row.contains(focused));
  useLayoutEffect(() => {
    if (!focused || focused === document.activeElement) return;
    if (focused.isConnected) return focused.focus({ preventScroll: true });
    // Focus the row that took its place, not its button, so that Enter acts on no other object.
    const rows = body.current.children;
    const row = rows[Math.min(index, rows.length - 1)];
    row.tabIndex = -1;
    row.focus({ preventScroll: true });
  });
  useLayoutEffect(() => {
    const element = body.current;
    return () => {
      if (element.contains(document.activeElement)) {
        element.closest("main").focus({ preventScroll: true });
      }
    };
  }, []);
}
