// Places a graph in columns from left to right. An edge that passes a column gets a slot of its
// own there, so that no line runs through a box.

export const NODE_WIDTH = 184;
export const NODE_HEIGHT = 46;
const SLOT_HEIGHT = 10;
const ROW_GAP = 14;
const MARGIN = 16;
const CENTRED_MAX = 8; // Amid more than this many, a box would be off the screen.

/** The nodes in an order in which every edge leads forward, but for those that close a cycle. */
function forwardOrder(ids, edges) {
  const leaving = Map.groupBy(edges, (edge) => edge.from);
  const reached = new Set(edges.map((edge) => edge.to));
  const seen = new Set();
  const finished = [];
  function visit(id) {
    if (seen.has(id)) return;
    seen.add(id);
    for (const edge of leaving.get(id) ?? []) visit(edge.to);
    finished.push(id);
  }
  ids.toSorted((a, b) => reached.has(a) - reached.has(b)).forEach(visit);
  return finished.reverse();
}

function columnsOf(order, spans) {
  const leaving = Map.groupBy(spans, (span) => span.left);
  const column = new Map(order.map((id) => [id, 0]));
  for (const id of order) {
    for (const { right } of leaving.get(id) ?? []) {
      column.set(right, Math.max(column.get(right), column.get(id) + 1));
    }
  }
  return column;
}

/** Places each slot beside the slots that it first leads to, and below the slot before it. */
function placeRows(columns) {
  const bottoms = columns.map(() => MARGIN - ROW_GAP);
  function place(slot, highest) {
    const own = [...new Set(slot.after)].filter((next) => next.y === undefined);
    const centred = own.slice(0, CENTRED_MAX);
    const least = Math.max(bottoms[slot.column] + ROW_GAP + slot.height / 2, highest);
    const rise = ((centred.length - 1) * (NODE_HEIGHT + ROW_GAP)) / 2;
    for (const next of own) place(next, least - rise);
    slot.y = Math.max(least, own.length && (centred[0].y + centred.at(-1).y) / 2);
    bottoms[slot.column] = slot.y + slot.height / 2;
  }
  for (const slot of columns[0]) place(slot, 0);
  return Math.max(...bottoms) + MARGIN;
}

/** Gives each node's left and middle, and the slots that each edge runs through, left to right. */
export function layOut({ nodes, edges }, gap) {
  const ids = [...nodes.keys()];
  const order = forwardOrder(ids, edges);
  const rank = new Map(order.map((id, index) => [id, index]));
  const spans = edges
    .filter((edge) => edge.from !== edge.to)
    .map((edge) => {
      const isBackward = rank.get(edge.from) > rank.get(edge.to);
      const [left, right] = isBackward ? [edge.to, edge.from] : [edge.from, edge.to];
      return { edge, isBackward, left, right };
    });
  const columnOf = columnsOf(order, spans);
  const columns = [];
  function newSlot(column, height) {
    const slot = { column, height, x: MARGIN + column * (NODE_WIDTH + gap), after: [] };
    (columns[column] ??= []).push(slot);
    return slot;
  }
  const places = new Map(ids.map((id) => [id, newSlot(columnOf.get(id), NODE_HEIGHT)]));
  const passes = new Map(); // Lines to one box share their slots.
  const routes = spans.map(({ edge, isBackward, left, right }) => {
    const slots = [places.get(left)];
    for (let column = columnOf.get(left) + 1; column < columnOf.get(right); column += 1) {
      const key = `${column} ${isBackward} ${edge.via} ${right}`;
      if (!passes.has(key)) passes.set(key, newSlot(column, SLOT_HEIGHT));
      slots.push(passes.get(key));
    }
    slots.push(places.get(right));
    slots.slice(1).forEach((slot, index) => slots[index].after.push(slot));
    return { edge, isBackward, slots };
  });
  const height = placeRows(columns);
  const width = 2 * MARGIN + columns.length * (NODE_WIDTH + gap) - gap;
  return { places, routes, width, height };
}
