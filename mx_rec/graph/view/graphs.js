// The graphs as linked ops, and the part of one that a lookup needs.

// Undoes the packing of page.py.
function unpack(graph, stages, texts) {
  const ops = graph.ops.map(([name, type, stage, , device, note, attributes], index) => ({
    graph,
    index,
    name,
    type: texts[type],
    stage: stages[stage],
    device: texts[device],
    note: texts[note],
    get attributes() {
      return attributes.map((text) => texts[text].split(/=(.*)/s, 2));
    },
    consumers: [],
  }));
  graph.ops.forEach(([, , , inputs], index) => {
    // An input that is read from a new batch has `origins`: the moved ops that put it there.
    ops[index].inputs = inputs.map(([source, output, isRewired, ...places]) => {
      ops[source].consumers.push(ops[index]);
      const origins = places.map((place) => ops[place]);
      return { op: ops[source], output: texts[output], isRewired: Boolean(isRewired), origins };
    });
  });
  for (const index of graph.copies) ops[index].isCopy = true;
  // A moved op is there twice: in the dataset, and where it was.
  const named = new Map();
  for (const op of ops) if (!named.has(op.name) || (isMoved(op) && !op.isCopy)) named.set(op.name, op);
  return Object.assign(graph, { ops, named });
}

function isMoved(op) {
  return op.stage.id === "moved";
}

// The ops that lead to a lookup's result. The new iterator carries the values of every lookup, and
// one op deduplicates the keys of many, so the walk passes those only by way of its own.
function wayOf(lookup, graph, lookups) {
  const keysOf = new Map(lookups.map(({ name, keys }) => [`${name}/positions`, keys]));
  const allKeys = new Set(keysOf.values());
  const found = new Set();
  const add = (op) => op && found.add(op);
  add(graph.named.get(lookup.output));
  for (const op of found) {
    add(graph.named.get(keysOf.get(op.name)));
    // A gradient hook has a second input that only carries its gradient token.
    const isHook = op.type === "IdentityN" && op.stage.id === "lookup";
    for (const input of isHook ? op.inputs.slice(0, 1) : op.inputs) {
      const isOthers = (source) => op.type === "MxRecPrepare" && allKeys.has(source.name);
      if (!isOthers(input.op) && !(op.stage.id === "queue" && isMoved(input.op))) add(input.op);
      for (const origin of input.origins) if (!isOthers(origin)) add(origin);
    }
  }
  // The program's own GetNext, which the rewrite bypasses.
  for (const name of lookup.sources) add(graph.named.get(name));
  return found;
}
