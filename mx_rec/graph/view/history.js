// Keeps the view in the browser's history, so that Back and reload return to it. The address has the
// lookup and the op, and the history's entry has the rest.

function addressOf(lookup, op) {
  const fields = [["lookup", lookup?.name], ["op", op?.name], ["in", op?.graph.title]];
  return `#${new URLSearchParams(fields.filter(([, value]) => value))}`;
}

class Trail {
  // An entry with another `stamp` is from a page that has since been written again.
  constructor(page, stamp) {
    Object.assign(this, { page, stamp });
    window.addEventListener("popstate", () => this.load());
    for (const type of ["click", "change", "input", "pointerup", "keyup"]) {
      window.addEventListener(type, () => this.save());
    }
    // Browsers limit how often an entry may change.
    window.addEventListener("wheel", () => {
      clearTimeout(this.timer);
      this.timer = setTimeout(() => this.save(), 200);
    });
  }

  load() {
    const { page } = this;
    const fields = new URLSearchParams(location.hash.slice(1));
    const lookup = page.lookupNamed.get(fields.get("lookup")) ?? null;
    const graph = page.graphs.find(({ title }) => title === fields.get("in"));
    const op = graph?.named.get(fields.get("op")) ?? page.find(fields.get("op"));
    if (history.state?.stamp === this.stamp) {
      page.restore(lookup, graph?.ops[history.state.selected], history.state);
    } else {
      page.showLookup(lookup);
      if (op) page.showOp(op);
    }
    this.save();
  }

  save() {
    const state = { stamp: this.stamp, ...this.page.state() };
    if (JSON.stringify(state) !== JSON.stringify(history.state)) history.replaceState(state, "");
  }

  // Makes a change that Back undoes.
  go(change) {
    const { page } = this;
    const start = addressOf(page.lookup, page.selected);
    this.save();
    change();
    const address = addressOf(page.lookup, page.selected);
    if (address === start) this.save();
    else history.pushState({ stamp: this.stamp, ...page.state() }, "", address);
  }
}
