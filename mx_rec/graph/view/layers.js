// Lays out the children of one open box in layers, from top to bottom.
//
// A cell is a child, a port on the box's border, or a place where a link passes through a layer.
// A link joins two cells, and leaves with `cells`: every cell on its way.

const BOX_GAP = 16;
const LINE_GAP = 9;
const LAYER_GAP = 20;

function newCell(width, height, order) {
  return { width, height, order, layer: 0, x: 0, above: [], below: [] };
}

// Gives the layers, of which the first has the entry ports and the last the exit ports.
function arrange(boxes, entries, exits, links) {
  const depth = assignLayers(boxes, links);
  for (const cell of exits) cell.layer = depth + 1;
  const layers = Array.from({ length: depth + 2 }, () => []);
  for (const cell of [...entries, ...boxes, ...exits]) layers[cell.layer].push(cell);
  thread(links, layers);
  reduceCrossings(layers);
  placeAcross(layers);
  return layers;
}

// Folding makes cycles. Where one is met, the box that was defined first goes on top.
function assignLayers(boxes, links) {
  const sources = new Map(boxes.map((cell) => [cell, new Set()]));
  const targets = new Map(boxes.map((cell) => [cell, new Set()]));
  for (const { from, to } of links) {
    if (sources.has(from) && sources.has(to)) {
      sources.get(to).add(from);
      targets.get(from).add(to);
    }
  }
  const waiting = [...boxes].sort((a, b) => a.order - b.order);
  const placed = [];
  while (waiting.length) {
    const ready = waiting.findIndex((cell) => [...sources.get(cell)].every((s) => s.layer));
    const [cell] = waiting.splice(Math.max(ready, 0), 1);
    cell.layer = 1 + Math.max(0, ...[...sources.get(cell)].map((source) => source.layer));
    placed.push(cell);
  }
  // A box sinks towards its consumers if that shortens more links than it stretches.
  const depth = Math.max(0, ...boxes.map((cell) => cell.layer));
  for (const cell of placed.reverse()) {
    const later = [...targets.get(cell)].map((t) => t.layer).filter((layer) => layer > cell.layer);
    const isFedFromOutside = links.some((link) => link.to === cell && !sources.has(link.from));
    if (later.length > sources.get(cell).size + isFedFromOutside) cell.layer = Math.min(...later) - 1;
  }
  return depth;
}

// Links of one bundle share the cells that they pass through.
function thread(links, layers) {
  const shared = new Map();
  for (const link of links) {
    const { from, to } = link;
    link.goesUp = to.layer <= from.layer;
    const [first, last, step] = link.goesUp
      ? [from.layer, to.layer, -1]
      : [from.layer + 1, to.layer - 1, 1];
    link.cells = [from];
    for (let layer = first; (last - layer) * step >= 0; layer += step) {
      const key = `${link.bundle} ${layer} ${step}`;
      if (!shared.has(key)) {
        shared.set(key, Object.assign(newCell(0, 0, from.order), { layer }));
        layers[layer].push(shared.get(key));
      }
      link.cells.push(shared.get(key));
    }
    link.cells.push(to);
    for (let i = 1; i < link.cells.length; i++) {
      const ends = [
        { cell: link.cells[i - 1], offset: i === 1 ? link.fromOffset : 0 },
        { cell: link.cells[i], offset: i === link.cells.length - 1 ? link.toOffset : 0 },
      ].sort((a, b) => a.cell.layer - b.cell.layer);
      const [upper, lower] = ends;
      if (upper.cell.layer === lower.cell.layer) continue;
      upper.cell.below.push({ ...lower, own: upper.offset });
      lower.cell.above.push({ ...upper, own: lower.offset });
    }
  }
}

// Sweeps up and down, sorting each layer by the mean place of its neighbours, and keeps the best.
function reduceCrossings(layers) {
  const number = (layer) => layer.forEach((cell, index) => (cell.index = index));
  const place = (cell, offset) => cell.index + offset / (cell.width + 1);
  const crossings = () => {
    let count = 0;
    for (const layer of layers) {
      const spans = layer.flatMap((cell) =>
        cell.below.map((next) => [place(cell, next.own), place(next.cell, next.offset)]),
      );
      spans.forEach(([a, b], i) => {
        for (let j = 0; j < i; j++) count += (a - spans[j][0]) * (b - spans[j][1]) < 0;
      });
    }
    return count;
  };
  for (const layer of layers) number(layer.sort((a, b) => a.order - b.order));
  let best = { count: crossings(), layers: layers.map((layer) => [...layer]) };
  for (let sweep = 0; sweep < 8 && best.count; sweep++) {
    const side = sweep % 2 ? "below" : "above";
    for (const layer of sweep % 2 ? [...layers].reverse() : layers) {
      const movable = layer.filter((cell) => cell[side].length && !cell.isPinned);
      for (const cell of movable) cell.pull = mean(cell[side].map((n) => place(n.cell, n.offset)));
      const places = movable.map((cell) => cell.index);
      movable.sort((a, b) => a.pull - b.pull).forEach((cell, i) => (layer[places[i]] = cell));
      number(layer);
    }
    const count = crossings();
    if (count < best.count) best = { count, layers: layers.map((layer) => [...layer]) };
  }
  best.layers.forEach((layer, index) => (layers[index] = layer));
}

// Moves each layer as near to its neighbours as its order allows, by isotonic regression. The later
// sweeps weigh a link by how nearly upright it is, which straightens it for good.
function placeAcross(layers) {
  for (let sweep = 0; sweep < 60; sweep++) {
    for (const layer of sweep % 2 ? [...layers].reverse() : layers) {
      const blocks = [];
      let packed = 0;
      layer.forEach((cell, index) => {
        const left = layer[index - 1];
        if (left) {
          packed += (left.width + cell.width) / 2 + (left.width || cell.width ? BOX_GAP : LINE_GAP);
        }
        cell.packed = packed;
        // A faint pull to the middle keeps parts that nothing joins together.
        const centring = cell.width ? 0.4 : 0.02;
        const block = { cells: [cell], weight: centring, sum: -centring * packed };
        for (const next of [...cell.above, ...cell.below]) {
          const wanted = next.cell.x + next.offset - next.own;
          const weight = sweep < 30 ? 1 : 40 / (Math.abs(wanted - cell.x) + 1);
          block.weight += weight;
          block.sum += weight * (wanted - packed);
        }
        while (blocks.length && blocks.at(-1).sum / blocks.at(-1).weight > block.sum / block.weight) {
          const before = blocks.pop();
          block.cells = before.cells.concat(block.cells);
          block.weight += before.weight;
          block.sum += before.sum;
        }
        blocks.push(block);
      });
      for (const { cells, sum, weight } of blocks) {
        for (const cell of cells) cell.x = sum / weight + cell.packed;
      }
    }
  }
}

function mean(values) {
  return values.reduce((sum, value) => sum + value, 0) / values.length;
}
