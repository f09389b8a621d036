// The page's state: which lookup is followed, what is open, what is selected and what is sought.

// Below this scale a name cannot be read, so a view starts no smaller.
const READABLE = 0.6;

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
    ops[index].inputs = inputs.map(([source, output, isRewired]) => {
      ops[source].consumers.push(ops[index]);
      return { op: ops[source], output: texts[output], isRewired: Boolean(isRewired) };
    });
  });
  // A moved op is there twice: in the dataset, and where it was.
  const named = new Map();
  for (const op of ops) if (!named.has(op.name) || isMoved(op)) named.set(op.name, op);
  return Object.assign(graph, { ops, named });
}

// A lookup's taps have a second input that only routes gradients, and is no part of its way.
function ancestorsOf(starts, isAllowed = () => true) {
  const found = new Set(starts.filter(Boolean));
  for (const op of found) {
    const isTap = op.type === "IdentityN" && op.stage.id === "lookup";
    for (const input of isTap ? op.inputs.slice(0, 1) : op.inputs) {
      if (isAllowed(input.op)) found.add(input.op);
    }
  }
  return found;
}

// The ops that lead to a lookup's result. The new iterator depends on every moved op, so it is the
// old graph that tells which of those are this lookup's own.
function wayOf(lookup, graph, graphs) {
  const [oldGraph] = graphs;
  const ends = graphs.length === 1 ? [lookup.keys] : [lookup.keys, lookup.output];
  const needed = ancestorsOf(ends.map((name) => oldGraph.named.get(name)));
  const moved = [...needed].map((op) => graph.named.get(op.name)).filter(isMoved);
  const prepares = moved.flatMap((op) => op.consumers).filter((op) => op.type === "MxRecPrepare");
  const starts = [graph.named.get(lookup.output), ...moved, ...prepares.filter(isMoved)];
  return ancestorsOf(starts, (op) => !isMoved(op));
}

function isMoved(op) {
  return op?.stage.id === "moved";
}

class Page {
  constructor(data) {
    const { stages, lookups, pipelines } = data;
    Object.assign(this, { stages, lookups, pipelines, choices: new Map(), matches: new Map() });
    this.graphs = data.graphs.map((graph) => unpack(graph, stages, data.texts));
    // An op keeps its place among its siblings from one pane to the other.
    const [first] = this.graphs;
    for (const op of this.graphs.flatMap((graph) => graph.ops)) {
      op.order = first.named.get(op.name)?.index ?? op.index;
    }
    this.hidden = new Set(["constants", ...stages.filter((s) => s.is_hidden).map((s) => s.id)]);
    this.panes = this.graphs.map((graph) => new Pane(graph, this));
    document.title = `${data.title} · mx-rec graph`;
    this.put("title", [data.title]);
    this.put("summary", [data.summary]);
    this.put("panes", this.panes.map((pane) => pane.element));
    this.put("lookups", [lookupList(this)]);
    this.drawLegend();
    this.listen();
    this.focusOn(null);
  }

  put(id, children) {
    const element = document.getElementById(id);
    element.replaceChildren(...children);
    element.scrollTop = 0;
  }

  drawLegend() {
    const used = new Set(this.graphs.flatMap((graph) => graph.ops.map((op) => op.stage)));
    const constants = { id: "constants", label: "Constants", help: "Const ops, in every stage." };
    this.switches = new Map();
    const entries = [...this.stages.filter((stage) => used.has(stage)), constants].map((stage) => {
      const change = () => {
        this.hidden[box.checked ? "delete" : "add"](stage.id);
        this.filter();
        this.drawAfresh();
      };
      const box = html("input", { type: "checkbox", change });
      this.switches.set(stage.id, box);
      return html("label", { class: `stage-${stage.id}`, title: stage.help }, box, stage.label);
    });
    this.put("stages", entries);
  }

  // Chooses the ops that the panes hold.
  filter() {
    for (const [id, box] of this.switches) box.checked = !this.hidden.has(id);
    for (const [lookup, button] of this.choices) button.classList.toggle("chosen", lookup === this.lookup);
    const hidesConstants = this.hidden.has("constants");
    for (const pane of this.panes) {
      pane.followed = this.lookup && wayOf(this.lookup, pane.graph, this.graphs);
      const isShown = (op) =>
        !this.hidden.has(op.stage.id) &&
        !(hidesConstants && op.type === "Const" && op.consumers.length) &&
        (!pane.followed || pane.followed.has(op));
      pane.show(pane.graph.ops.filter(isShown));
    }
  }

  // Shows only what leads to one lookup's result, or with null the whole graph.
  focusOn(lookup) {
    Object.assign(this, { lookup, selected: null });
    this.filter();
    const stages = this.panes.flatMap((pane) => pane.root.children);
    this.open = keysToOpen(stages, (box) => box.stage.boxes_shown[lookup ? 1 : 0]);
    this.drawAfresh();
    this.describe();
  }

  drawAfresh() {
    for (const pane of this.panes) pane.draw();
    const scale = Math.max(READABLE, Math.min(...this.panes.map((pane) => pane.scaleToFit())));
    for (const pane of this.panes) pane.showTop(scale);
  }

  describe() {
    if (this.selected) this.put("details", opDetails(this, this.selected));
    else this.put("details", this.lookup ? lookupDetails(this, this.lookup) : overview(this));
  }

  toggle(box) {
    this.open[this.open.has(box.key) ? "delete" : "add"](box.key);
    for (const pane of this.panes) pane.drawAround(box.key);
  }

  // Selects an op in both panes, and uncovers it unless it was clicked in one.
  select(op, clickedPane) {
    this.selected = op;
    if (op && !clickedPane) this.uncover(op);
    for (const pane of this.panes) {
      pane.mark();
      const box = pane.shownAs(this.selectedIn(pane.graph));
      if (box && pane !== clickedPane) pane.bringIntoView(box);
    }
    this.describe();
  }

  uncover(op) {
    const home = this.panes.find((pane) => pane.graph === op.graph);
    if (!home.boxOf.has(op)) {
      if (!home.followed?.has(op)) this.lookup = null;
      this.hidden.delete(op.stage.id);
      if (op.type === "Const") this.hidden.delete("constants");
      this.filter();
    }
    for (const pane of this.panes) {
      const box = pane.boxOf.get(this.selectedIn(pane.graph));
      for (let up = box?.parent; up; up = up.parent) this.open.add(up.key);
    }
    for (const pane of this.panes) pane.draw();
  }

  selectedIn(graph) {
    return this.selected?.graph === graph ? this.selected : graph.named.get(this.selected?.name);
  }

  // The op of this name, in the last graph that runs it.
  find(name) {
    const ops = this.graphs.map((graph) => graph.named.get(name)).filter(Boolean);
    return ops.findLast((op) => op.stage.id !== "unused") ?? ops[0];
  }

  matchesIn(graph) {
    return this.matches.get(graph) ?? [];
  }

  // Every word has to be in an op's name or type, in any case.
  search(query) {
    const words = query.toLowerCase().split(/\s+/).filter(Boolean);
    const fits = (...texts) => {
      const text = texts.join(" ").toLowerCase();
      return words.length > 0 && words.every((word) => text.includes(word));
    };
    for (const graph of this.graphs) this.matches.set(graph, graph.ops.filter((op) => fits(op.name, op.type)));
    const names = new Set([...this.matches.values()].flat().map((op) => op.name));
    const ops = [...names].map((name) => this.find(name));
    const isExact = (op) => op.name === query.trim();
    ops.sort((a, b) => isExact(b) - isExact(a) || a.stage.is_hidden - b.stage.is_hidden);
    this.firstMatch = ops[0];
    const lookups = this.lookups.filter((lookup) => fits(lookup.name, lookup.table));
    this.put("results", words.length ? searchResults(this, lookups, ops) : []);
    document.body.classList.toggle("searching", words.length > 0);
    for (const pane of this.panes) pane.mark();
  }

  listen() {
    const field = document.getElementById("search");
    field.addEventListener("input", () => this.search(field.value));
    field.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && this.firstMatch) this.select(this.firstMatch);
    });
    document.addEventListener("keydown", (event) => {
      if (event.key === "/" && event.target !== field) {
        event.preventDefault();
        field.select();
      } else if (event.key === "Escape") {
        this.search((field.value = ""));
        this.select(null);
      }
    });
  }
}

new Page(JSON.parse(document.getElementById("data").textContent));
