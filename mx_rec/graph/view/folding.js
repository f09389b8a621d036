// Arranges a graph's ops into a tree of boxes: stages, then name scopes, then ops.

const MAX_SCOPE_DEPTH = 12;
// A scope with more children than this is cut into runs, so that no layout is ever large.
const MAX_CHILDREN = 40;
const RUNS = 10;

// For each pane's list of ops, gives the root and each op's box. A box has `op` or else `children`.
// One tree is made of all the lists, so a scope or a run holds the same ops in every pane.
function fold(lists, stages) {
  const entries = new Map();
  lists.forEach((ops, pane) => {
    for (const op of ops) {
      // Two datasets can each have a copy of one op.
      let key = `op\n${op.stage.id}\n${op.name}`;
      while (entries.get(key)?.ops[pane]) key += "\n";
      if (!entries.has(key)) entries.set(key, { key, name: op.name, stage: op.stage, order: op.order, ops: [] });
      entries.get(key).ops[pane] = op;
    }
  });
  const top = arrangeByName([...entries.values()].sort((a, b) => a.order - b.order), stages);
  return lists.map((_, pane) => {
    const boxOf = new Map();
    function own({ ops, children, ...shared }) {
      if (ops) {
        const op = ops[pane];
        if (op) boxOf.set(op, { ...shared, op, count: op.isCopy ? 0 : 1, copies: op.isCopy ? 1 : 0 });
        return boxOf.get(op);
      }
      const box = { ...shared, children: children.map(own).filter(Boolean), count: 0, copies: 0 };
      for (const child of box.children) {
        child.parent = box;
        box.count += child.count;
        box.copies += child.copies;
      }
      return box.children.length ? box : null;
    }
    return { root: own({ key: "", children: top }) ?? { key: "", children: [] }, boxOf };
  });
}

// Gives a box for each stage that has any of these ops.
function arrangeByName(ops, stages) {
  const tries = new Map();
  const newTrie = () => ({ scopes: new Map(), ops: [] });
  for (const op of ops) {
    if (!tries.has(op.stage)) tries.set(op.stage, newTrie());
    let trie = tries.get(op.stage);
    for (const part of op.name.split("/", MAX_SCOPE_DEPTH)) {
      if (!trie.scopes.has(part)) trie.scopes.set(part, newTrie());
      trie = trie.scopes.get(part);
    }
    trie.ops.push(op);
  }

  function group(key, label, stage, children) {
    if (children.length > MAX_CHILDREN) {
      const size = Math.ceil(children.length / RUNS);
      const runs = [];
      for (let start = 0; start < children.length; start += size) {
        const run = children.slice(start, start + size);
        const range = `${run[0].label} … ${run.at(-1).label}`;
        runs.push(run.length > 1 ? group(`${key}\n${start} ${size}`, range, stage, run) : run[0]);
      }
      children = runs;
    }
    const order = children.reduce((least, child) => Math.min(least, child.order), Infinity);
    return { key, label, stage, children, order };
  }

  // `shown` is how many characters of the scope's path the boxes around it display already.
  function contents(trie, stage, path, shown) {
    const boxes = trie.ops.map((op) => {
      const label = op.name.slice(shown) || op.name.split("/").at(-1) || op.name;
      return { ...op, label };
    });
    for (const [part, inner] of trie.scopes) {
      const scope = `${path}${part}/`;
      if (inner.ops.length + inner.scopes.size === 1) {
        boxes.push(...contents(inner, stage, scope, shown));
      } else {
        const children = contents(inner, stage, scope, scope.length);
        boxes.push(group(`${stage.id}\n${scope}`, scope.slice(shown, -1), stage, children));
      }
    }
    return boxes;
  }

  return stages
    .filter((stage) => tries.has(stage))
    .map((stage, order) => {
      // A scope that holds the whole stage gets no box of its own.
      let [trie, path] = [tries.get(stage), ""];
      while (trie.scopes.size === 1 && !trie.ops.length) {
        const [[part, inner]] = trie.scopes;
        if (inner.ops.length) break;
        [trie, path] = [inner, `${path}${part}/`];
      }
      const children = contents(trie, stage, path, path.length);
      return Object.assign(group(stage.id, stage.label, stage, children), { order, isStage: true });
    });
}

// The keys of the boxes to open: level by level, while a stage shows at most `mostIn(stage)` boxes
// in every pane.
function keysToOpen(stages, mostIn) {
  const [opened, refused] = [new Set(), new Set()];
  for (const stage of stages) {
    let [level, shown] = [[stage], 1];
    while (level.length) {
      const next = level.flatMap((box) => box.children);
      shown += next.length - level.length;
      const fits = shown <= mostIn(stage);
      for (const box of level) (fits ? opened : refused).add(box.key);
      level = fits ? next.filter((box) => box.children) : [];
    }
  }
  return new Set([...opened].filter((key) => !refused.has(key)));
}

// The edges between the boxes that show. Each stands for all the inputs between its two ends.
function visibleEdges(boxOf, boxShowing) {
  const shownAs = new Map([...boxOf.keys()].map((op) => [op, boxShowing(op)]));
  const bySource = new Map();
  for (const [op, to] of shownAs) {
    for (const input of op.inputs) {
      const from = shownAs.get(input.op);
      if (!from || from === to) continue;
      if (!bySource.has(from)) bySource.set(from, new Map());
      const edges = bySource.get(from);
      if (!edges.has(to)) edges.set(to, { from, to, carriesData: false, isRewired: false });
      edges.get(to).carriesData ||= Boolean(input.output);
      edges.get(to).isRewired ||= input.isRewired;
    }
  }
  return [...bySource.values()].flatMap((edges) => [...edges.values()]);
}
