// Keeps the keyboard's place in a table whose rows move, come and go.
import { useLayoutEffect } from "../lib/ui.js";

/** Takes a ref of the table's body. A browser drops the focus of a row that is merely moved. */
export function useRowFocus(body) {
  const focused = body.current?.contains(document.activeElement) && document.activeElement;
  const index = focused && focused.closest("tr").sectionRowIndex;
  useLayoutEffect(() => {
    if (!focused || focused === document.activeElement) return;
    if (focused.isConnected) return focused.focus({ preventScroll: true });
    // The row in its place, and not that row's button: Enter must not act on another object.
    const { rows } = body.current;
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
