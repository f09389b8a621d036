// The page's state: which lookup is followed, what is open, what is selected and what is sought.

// Below this scale a name cannot be read, so a view starts no smaller.
const READABLE = 0.6;
const inOrder = new Intl.Collator("en", { numeric: true }).compare;

class Page {
  constructor(data) {
    const { stages, lookups, pipelines, variables, replacements } = data;
    Object.assign(this, { stages, lookups, pipelines, variables, replacements, matches: new Map() });
    lookups.sort((a, b) => inOrder(a.table, b.table) || inOrder(a.name, b.name));
    this.lookupNamed = new Map(lookups.map((lookup) => [lookup.name, lookup]));
    this.graphs = data.graphs.map((graph) => unpack(graph, stages, data.texts));
    // An op has the place among its siblings where it was first built, in both panes.
    const order = new Map();
    for (const op of this.graphs.flatMap((graph) => graph.ops)) {
      if (!order.has(op.name)) order.set(op.name, order.size);
      op.order = order.get(op.name);
    }
    this.hidden = new Set(["constants", ...stages.filter((s) => s.is_hidden).map((s) => s.id)]);
    this.panes = this.graphs.map((graph) => new Pane(graph, this));
    this.field = document.getElementById("search");
    this.onlyInStep = html("input", { type: "checkbox", change: () => this.listLookups() });
    document.title = `${data.title} · mx-rec graph`;
    this.put("title", [data.title]);
    this.put("summary", [data.summary]);
    this.put("panes", this.panes.map((pane) => pane.element));
    this.put("filter", inStepFilter(this));
    this.listLookups();
    this.drawLegend();
    this.listen();
    this.trail = new Trail(this, data.stamp);
    this.trail.load();
  }

  put(id, children) {
    const element = document.getElementById(id);
    element.replaceChildren(...children);
    element.scrollTop = 0;
  }

  state() {
    return {
      selected: this.selected?.index,
      hidden: [...this.hidden],
      open: [...this.open],
      query: this.field.value,
      onlyInStep: this.onlyInStep.checked,
      views: this.panes.map((pane) => pane.view),
    };
  }

  restore(lookup, selected, { hidden, open, query, onlyInStep, views }) {
    Object.assign(this, { lookup, selected, hidden: new Set(hidden), open: new Set(open) });
    [this.field.value, this.onlyInStep.checked] = [query, onlyInStep];
    this.filter();
    this.panes.forEach((pane, index) => (pane.draw(), pane.move(views[index])));
    this.listLookups();
    this.describe();
  }

  listLookups() {
    this.put("lookups", lookupList(this, this.lookups.filter(this.passesFilter)));
    if (this.open) this.search();
    this.markChoice();
  }

  passesFilter = (lookup) => lookup.is_in_step || !this.onlyInStep.checked;

  markChoice() {
    for (const button of document.querySelectorAll(".choice")) {
      const isChosen = button.lookup === this.lookup;
      button.classList.toggle("chosen", isChosen);
      if (!isChosen || !button.offsetParent) continue;
      // scrollIntoView would also scroll a phone's page away from the graphs.
      const [own, list] = [button, button.closest("nav")].map((each) => each.getBoundingClientRect());
      if (own.top < list.top || own.bottom > list.bottom) {
        button.closest("nav").scrollTop += own.top - list.top - list.height / 3;
      }
    }
  }

  drawLegend() {
    const used = new Set(this.graphs.flatMap((graph) => graph.ops.map((op) => op.stage)));
    const constants = { id: "constants", label: "Constants", help: "Const ops, in every stage." };
    this.switches = new Map();
    const entries = [...this.stages.filter((stage) => used.has(stage)), constants].map((stage) => {
      const change = () => this.setShown(stage.id, box.checked);
      const box = html("input", { type: "checkbox", change });
      this.switches.set(stage.id, box);
      return html("label", { class: `stage-${stage.id}`, title: stage.help }, box, stage.label);
    });
    this.put("stages", entries);
  }

  setShown(id, isShown) {
    const seen = new Set(this.panes.flatMap((pane) => pane.shown.map((box) => box.key)));
    this.redraw(null, () => {
      this.hidden[isShown ? "delete" : "add"](id);
      this.filter();
      // With more ops or fewer, what was in sight may now lie in another scope or run.
      const visit = (box) => (seen.has(box.key) && this.openTo(box), box.children?.forEach(visit));
      for (const pane of this.panes) visit(pane.root);
    });
  }

  // Chooses the ops that the panes hold.
  filter() {
    for (const [id, box] of this.switches) box.checked = !this.hidden.has(id);
    this.markChoice();
    // One that waits for another op is a link in a chain, and so is always shown.
    const isPlainConstant = (op) => op.type === "Const" && op.consumers.length && !op.inputs.length;
    const lists = this.panes.map((pane) => {
      pane.followed = this.lookup && wayOf(this.lookup, pane.graph, this.lookups);
      const isShown = (op) =>
        !this.hidden.has(op.stage.id) &&
        !(this.hidden.has("constants") && isPlainConstant(op)) &&
        (!pane.followed || pane.followed.has(op));
      return pane.graph.ops.filter(isShown);
    });
    fold(lists, this.stages).forEach((tree, index) => Object.assign(this.panes[index], tree));
  }

  focusOn(lookup) {
    this.trail.go(() => this.showLookup(lookup));
  }

  // Shows only what leads to one lookup's result, or with null the whole graph.
  showLookup(lookup) {
    Object.assign(this, { lookup, selected: null });
    this.filter();
    const stages = this.panes.flatMap((pane) => pane.root.children);
    this.open = keysToOpen(stages, (box) => box.stage.boxes_shown[lookup ? 1 : 0]);
    for (const pane of this.panes) pane.draw();
    const scale = Math.max(READABLE, Math.min(...this.panes.map((pane) => pane.scaleToFit())));
    for (const pane of this.panes) pane.showTop(scale);
    this.describe();
  }

  describe() {
    if (this.selected) this.put("details", opDetails(this, this.selected));
    else this.put("details", this.lookup ? lookupDetails(this, this.lookup) : overview(this));
  }

  // Draws after a change, and keeps each pane's place: the box of this key, if it has one.
  redraw(key, change) {
    const places = this.panes.map((pane) => pane.places(key));
    change();
    this.panes.forEach((pane, index) => pane.drawAt(places[index]));
  }

  toggle(box) {
    this.redraw(box.key, () => this.open[this.open.has(box.key) ? "delete" : "add"](box.key));
  }

  openTo(box) {
    for (let up = box?.parent; up?.parent; up = up.parent) this.open.add(up.key);
  }

  select(op, clickedPane) {
    this.trail.go(() => this.showOp(op, clickedPane));
  }

  // Selects an op, and uncovers it and its counterpart.
  showOp(op, clickedPane) {
    this.selected = op;
    const isInSight = (pane) => pane.selectedBox() === pane.boxOf.get(this.selectedIn(pane));
    const home = op && this.panes.find((pane) => pane.graph === op.graph);
    if (op && !(home.boxOf.has(op) && this.panes.every(isInSight))) {
      this.redraw(home.boxOf.get(op)?.key, () => this.uncover(op, home));
    }
    for (const pane of this.panes) {
      pane.mark();
      const box = pane.selectedBox();
      if (box && pane !== clickedPane) pane.bringIntoView(box);
    }
    this.describe();
  }

  uncover(op, home) {
    if (!home.boxOf.has(op)) {
      if (!home.followed?.has(op)) this.lookup = null;
      this.hidden.delete(op.stage.id);
      if (op.type === "Const") this.hidden.delete("constants");
      this.filter();
    }
    for (const pane of this.panes) this.openTo(pane.boxOf.get(this.selectedIn(pane)));
  }

  replacing(name) {
    return this.replacements.filter(([old]) => old === name).map(([, made]) => made);
  }

  replacedBy(name) {
    return this.replacements.filter(([, made]) => made === name).map(([old]) => old);
  }

  // The selected op, or in the other pane the one that does its work.
  selectedIn({ graph, boxOf }) {
    const { selected } = this;
    if (!selected || selected.graph === graph) return selected;
    const { name } = selected;
    const names = graph === this.graphs[0] ? [name, ...this.replacedBy(name)] : [...this.replacing(name), name];
    return names.map((each) => graph.named.get(each)).find((op) => boxOf.has(op));
  }

  // The op of this name, in the last graph that runs it.
  find(name) {
    const ops = this.graphs.map((graph) => graph.named.get(name)).filter(Boolean);
    return ops.findLast((op) => op.stage.id !== "unused") ?? ops[0];
  }

  matchesIn(graph) {
    return this.matches.get(graph) ?? [];
  }

  // Every word has to be in an op's name or type, in any case. An exact name comes first.
  search() {
    const query = this.field.value.trim();
    const words = query.toLowerCase().split(/\s+/).filter(Boolean);
    const fits = (...texts) => {
      const text = texts.join(" ").toLowerCase();
      return words.length > 0 && words.every((word) => text.includes(word));
    };
    const exactness = (each) => (each?.name === query) + (each?.name.toLowerCase() === query.toLowerCase());
    for (const graph of this.graphs) this.matches.set(graph, graph.ops.filter((op) => fits(op.name, op.type)));
    const names = new Set([...this.matches.values()].flat().map((op) => op.name));
    const ops = [...names].map((name) => this.find(name));
    ops.sort((a, b) => exactness(b) - exactness(a) || a.stage.is_hidden - b.stage.is_hidden);
    const lookups = this.lookups.filter(
      (lookup) => fits(lookup.name, lookup.table) && (this.passesFilter(lookup) || exactness(lookup)),
    );
    lookups.sort((a, b) => exactness(b) - exactness(a));
    const opsFirst = exactness(ops[0]) > exactness(lookups[0]);
    this.put("results", words.length ? searchResults(this, lookups, ops, opsFirst) : []);
    document.body.classList.toggle("searching", words.length > 0);
    this.markChoice();
    for (const pane of this.panes) pane.mark();
  }

  listen() {
    const { field } = this;
    field.addEventListener("input", () => this.search());
    field.addEventListener("keydown", (event) => {
      if (event.key === "Enter") document.querySelector("#results li > *")?.click();
    });
    document.addEventListener("keydown", (event) => {
      if (event.key === "/" && event.target !== field) {
        event.preventDefault();
        field.select();
      } else if (event.key === "Escape") {
        field.value = "";
        this.search();
        this.select(null);
      }
    });
  }
}

new Page(JSON.parse(document.getElementById("data").textContent));
