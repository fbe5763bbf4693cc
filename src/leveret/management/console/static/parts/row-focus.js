// Keeps the keyboard's place in a table or a list whose rows move, come and go.
import { useLayoutEffect } from "../lib/ui.js";

/** Takes a ref of the rows' parent. A browser drops the focus of a row that is merely moved. */
export function useRowFocus(body) {
  const focused = body.current?.contains(document.activeElement) && document.activeElement;
  const index = focused && [...body.current.children].findIndex((row) => row.contains(focused));
  useLayoutEffect(() => {
    if (!focused || focused === document.activeElement) return;
    if (focused.isConnected) return focused.focus({ preventScroll: true });
    // The row in its place, and not that row's button: Enter must not act on another object.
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
