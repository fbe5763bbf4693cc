// Shortens the labels of bindings, and keeps what tells them from the others of their exchange.

const LENGTH_MAX = 32;
// How a label is split: first into its key and arguments, then into words. Separators are kept.
const PIECES = [/(, )/, /([^\p{L}\p{N}*#]+)/u];

const fits = (text) => [...text].length <= LENGTH_MAX;

function withoutShared(label, others, pattern) {
  const theirs = others.map((other) => new Set(other.split(pattern)));
  const pieces = label.split(pattern);
  const differs = (piece, at) => at % 2 === 0 && theirs.some((each) => !each.has(piece));
  const kept = pieces.map(differs);
  if (!kept.includes(true)) return label;
  const isShown = (at) => kept[at] || (at % 2 === 1 && kept[at - 1] && kept[at + 1]);
  return pieces
    .map((piece, at) => (isShown(at) ? piece : "…"))
    .join("")
    .replace(/…+/g, "…");
}

function shorten(label, siblings) {
  if (fits(label)) return label;
  const others = siblings.filter((other) => other !== label);
  let text = label;
  for (const pattern of PIECES) {
    text = withoutShared(label, others, pattern);
    if (fits(text)) return text;
  }
  const [letters, half] = [[...text], LENGTH_MAX / 2];
  return `${letters.slice(0, half - 1).join("")}…${letters.slice(-half).join("")}`;
}

/**
 * The one label that these edges share at the box where they end, as `{text, title, isLit}`. It
 * names the lit keys if any are. `bySource` has all the graph's edges.
 */
export function sharedLabel(edges, bySource) {
  const lit = edges.flatMap((edge) => [...edge.lit]);
  const all = [...new Set(edges.flatMap((edge) => [...edge.labels]))].filter(Boolean);
  const [first, ...more] = lit.length ? lit.filter(Boolean) : all;
  if (!first) return null;
  const { from } = edges.find((edge) => edge.labels.has(first));
  const bindings = bySource.get(from).filter((edge) => edge.via === "binding");
  const text = shorten(
    first,
    bindings.flatMap((edge) => [...edge.labels]),
  );
  return {
    text: more.length ? `${text} +${more.length}` : text,
    title: all.join("\n"),
    isLit: lit.length > 0,
  };
}
