// Places a whole tree of boxes, and routes its edges through ports on the borders of open boxes.

const PADDING = 12;
const HEADER = 22;

// Sets x, y, width and height on each box that shows, and `points` on each edge.
// `sizeOf(box)` gives a closed box's size, or the least that an open one's header needs.
function layOut(root, edges, isOpen, sizeOf) {
  bundle(edges);
  // Later passes order the ports by where their edges' far ends lay: first the exits, and then the
  // entries. If both changed at once, two edges that cross would only swap sides.
  for (const pass of [1, 2, 3]) {
    for (const edge of edges) {
      if (pass === 2) edge.exitOrder = edge.to.x + edge.to.width / 2;
      if (pass === 3) edge.entryOrder = edge.from.x + edge.from.width / 2;
    }
    const frames = new Map();
    const frameOf = (box) => {
      if (!frames.has(box)) frames.set(box, { entries: new Map(), exits: new Map(), links: new Map() });
      return frames.get(box);
    };
    for (const edge of edges) split(edge, frameOf);
    measure(root, frameOf, (box) => box === root || isOpen(box), sizeOf);
    settle(root, 0, 0);
  }
  for (const edge of edges) edge.points = edge.links.flatMap(pointsOf);
}

// Edges that share a source, or else a target, run together. None shares both ways, so a line that
// forks or joins is never ambiguous.
function bundle(edges) {
  const [leaving, arriving] = [new Map(), new Map()];
  for (const { from, to } of edges) {
    leaving.set(from, (leaving.get(from) ?? 0) + 1);
    arriving.set(to, (arriving.get(to) ?? 0) + 1);
  }
  for (const edge of edges) {
    const byTarget = arriving.get(edge.to) > leaving.get(edge.from);
    edge.bundle = byTarget ? `to ${edge.to.key}` : `from ${edge.from.key}`;
  }
}

// Cuts an edge into one link for each open box that it passes through.
function split(edge, frameOf) {
  const lineage = (box) => (box ? [...lineage(box.parent), box] : []);
  const [out, into] = [lineage(edge.from), lineage(edge.to)];
  const fork = out.findIndex((box, depth) => box !== into[depth]);
  const link = (box, source, target) => {
    const { links, entries, exits } = frameOf(box);
    if (!source || !target) {
      const [ports, order] = source ? [exits, edge.exitOrder] : [entries, edge.entryOrder];
      if (!ports.has(edge.bundle)) {
        const port = newCell(0, 0, order ?? ports.size);
        ports.set(edge.bundle, Object.assign(port, { isPinned: order !== undefined }));
      }
    }
    const key = JSON.stringify([edge.bundle, source?.key, target?.key]);
    if (!links.has(key)) links.set(key, { box, source, target, bundle: edge.bundle });
    return links.get(key);
  };
  edge.links = [
    ...out.slice(fork + 1).reverse().map((box) => link(box.parent, box, null)),
    link(out[fork - 1], out[fork], into[fork]),
    ...into.slice(fork + 1).map((box) => link(box.parent, null, box)),
  ];
}

// Sizes a box, and places its cells relative to its corner.
function measure(box, frameOf, isOpen, sizeOf) {
  Object.assign(box, box.parent ? sizeOf(box) : { width: 0 });
  box.isOpen = Boolean(box.children) && isOpen(box);
  if (!box.isOpen) return;
  for (const child of box.children) {
    measure(child, frameOf, isOpen, sizeOf);
    child.cell = newCell(child.width, child.height, child.order);
  }
  const frame = frameOf(box);
  const links = [...frame.links.values()];
  const offset = (child, side, key) =>
    child?.isOpen ? frameOf(child)[side].get(key).x - child.width / 2 : 0;
  for (const link of links) {
    link.from = link.source?.cell ?? frame.entries.get(link.bundle);
    link.to = link.target?.cell ?? frame.exits.get(link.bundle);
    link.fromOffset = offset(link.source, "exits", link.bundle);
    link.toOffset = offset(link.target, "entries", link.bundle);
  }
  const boxes = box.children.map((child) => child.cell);
  const layers = arrange(boxes, [...frame.entries.values()], [...frame.exits.values()], links);

  const cells = layers.flat();
  const left = cells.reduce((least, cell) => Math.min(least, cell.x - cell.width / 2), 0);
  const right = cells.reduce((most, cell) => Math.max(most, cell.x + cell.width / 2), 0);
  box.width = Math.max(box.width, right - left + 2 * PADDING);
  for (const cell of cells) cell.x += (box.width - left - right) / 2;
  let y = 0;
  layers.forEach((layer, index) => {
    const isBorder = index === 0 || index === layers.length - 1;
    const height = Math.max(index ? 0 : HEADER - 8, ...layer.map((cell) => cell.height));
    for (const cell of layer) {
      Object.assign(cell, { top: y, bottom: y + height });
      cell.y = isBorder ? y : y + (height - cell.height) / 2;
    }
    // Links that go far sideways need more room to bend in.
    const reach = layer.flatMap((cell) =>
      cell.below.map((next) => Math.abs(next.cell.x + next.offset - cell.x - next.own)),
    );
    const bend = Math.min(40, reach.reduce((most, value) => Math.max(most, value), 0) / 14);
    box.height = y;
    y += height + (index >= layers.length - 2 ? PADDING : LAYER_GAP) + bend;
  });
}

function settle(box, x, y) {
  Object.assign(box, { x, y });
  if (!box.isOpen) return;
  for (const child of box.children) {
    settle(child, x + child.cell.x - child.width / 2, y + child.cell.y);
  }
}

// A point with `turn` is reached by a U-turn, downwards (1) or upwards (-1).
function pointsOf({ box, from, to, cells, fromOffset, toOffset, goesUp }) {
  const points = [];
  const add = (x, y, turn) => points.push({ x: box.x + x, y: box.y + y, turn });
  add(from.x + fromOffset, from.y + from.height);
  add(from.x + fromOffset, from.bottom);
  cells.slice(1, -1).forEach((cell, index) => {
    add(cell.x, goesUp ? cell.bottom : cell.top, goesUp && index === 0 ? 1 : 0);
    add(cell.x, goesUp ? cell.top : cell.bottom);
  });
  add(to.x + toOffset, to.top, goesUp ? -1 : 0);
  add(to.x + toOffset, to.y);
  return points;
}

function pathThrough(points) {
  const text = (x, y) => `${x.toFixed(1)} ${y.toFixed(1)}`;
  const steps = points.slice(1).map((point, index) => {
    const last = points[index];
    const middle = (last.y + point.y) / 2 + (point.turn ?? 0) * 16;
    const isStraight = Math.abs(last.x - point.x) < 0.1;
    if (isStraight) return Math.abs(last.y - point.y) < 0.1 ? "" : `L${text(point.x, point.y)}`;
    return `C${text(last.x, middle)} ${text(point.x, middle)} ${text(point.x, point.y)}`;
  });
  return `M${text(points[0].x, points[0].y)}${steps.join("")}`;
}
