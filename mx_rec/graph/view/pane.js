// Draws one graph in SVG, and lets the user pan, zoom and fold it.
// Names come from users' files, so they enter the document only as text nodes.

const MAX_LABEL = 30;
const ruler = document.createElement("canvas").getContext("2d");

function fill(made, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") made.addEventListener(name, value);
    else made.setAttribute(name, value);
  }
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function shorten(text) {
  return text.length > MAX_LABEL ? `${text.slice(0, 10)}…${text.slice(11 - MAX_LABEL)}` : text;
}

function widthOf(text, font) {
  ruler.font = `${font} system-ui, sans-serif`;
  return ruler.measureText(text).width;
}

class Pane {
  // `page` has the state that the panes share, and hears of clicks.
  constructor(graph, page) {
    Object.assign(this, { graph, page, view: { x: 0, y: 0, scale: 1 } });
    this.drawing = svg("g", {});
    this.canvas = svg("svg", { "aria-label": graph.title }, this.drawing);
    const button = (label, title, click) => html("button", { title, click }, label);
    this.element = html(
      "section",
      { class: "pane" },
      html(
        "div",
        { class: "bar" },
        html("h2", {}, graph.title),
        html("span", { class: "faint file" }, `${graph.file}, ${counted(graph.ops.length, "op")}`),
        button("−", "Zoom out", () => this.zoom(1 / 1.3)),
        button("+", "Zoom in", () => this.zoom(1.3)),
        button("Fit", "Show everything", () => this.showTop(this.scaleToFit())),
      ),
      this.canvas,
    );
    this.listen();
  }

  show(ops) {
    Object.assign(this, fold(ops, this.page.stages));
  }

  isOpen = (box) => this.page.open.has(box.key);

  captions(box) {
    const label = box.isStage ? (this.graph.stage_labels[box.stage.id] ?? box.label) : shorten(box.label);
    if (box.op) return [label, shorten(box.op.type)];
    return [`${this.isOpen(box) ? "▾" : "▸"} ${label}`, counted(box.count, "op")];
  }

  sizeOf = (box) => {
    const [label, detail] = this.captions(box);
    return { width: 20 + Math.max(widthOf(label, "600 12px"), widthOf(detail, "10px")), height: 34 };
  };

  draw() {
    this.edges = visibleEdges(this.boxOf, this.isOpen);
    layOut(this.root, this.edges, this.isOpen, this.sizeOf);
    this.shown = [];
    const visit = (box) => {
      this.shown.push(box);
      if (box.isOpen) box.children.forEach(visit);
    };
    this.root.children.forEach(visit);
    const [frames, lines, boxes] = [0, 1, 2].map(() => svg("g", {}));
    for (const box of this.shown) {
      const { x, y, width, height } = box;
      const kind = `frame stage-${box.stage.id} ${box.isStage ? "outer" : ""}`;
      if (box.isOpen) frames.append(svg("rect", { x, y, width, height, rx: 8, class: kind }));
      boxes.append((box.element = this.drawBox(box)));
    }
    for (const edge of [...this.edges].sort((a, b) => a.isRewired - b.isRewired)) {
      const { x, y } = edge.points.at(-1);
      const kind = `edge ${edge.carriesData ? "" : "control"} ${edge.isRewired ? "rewired" : ""}`;
      const line = svg("path", { d: pathThrough(edge.points) });
      const head = svg("polygon", { points: `${x},${y} ${x - 3.5},${y - 6} ${x + 3.5},${y - 6}` });
      lines.append((edge.element = svg("g", { class: kind }, line, head)));
    }
    this.drawing.replaceChildren(frames, lines, boxes);
    this.mark();
  }

  drawBox(box) {
    const [label, detail] = this.captions(box);
    const { width } = box;
    const act = () => (box.op ? this.page.select(box.op, this) : this.page.toggle(box));
    const parts = box.isOpen
      ? [svg("rect", { width, height: HEADER, rx: 8 }), svg("text", { x: 9, y: 15 }, label)]
      : [
          box.children && svg("rect", { x: 3, y: -3, width, height: box.height, rx: 5 }),
          svg("rect", { width, height: box.height, rx: 5 }),
          svg("text", { x: width / 2, y: 15 }, label),
          svg("text", { x: width / 2, y: 28, class: "detail" }, detail),
        ];
    const attributes = {
      class: `box ${box.op ? "op" : box.isOpen ? "open" : "folded"} stage-${box.stage.id}`,
      transform: `translate(${box.x} ${box.y})`,
      tabindex: 0,
      role: "button",
      click: () => this.wasDragged || act(),
      keydown: (event) => event.key === "Enter" && act(),
    };
    const tip = box.op ? box.op.name : `${box.isStage ? box.stage.help : box.label}`;
    return svg("g", attributes, svg("title", {}, tip), parts);
  }

  // The box that shows `op`: its own, or the folded one around it.
  shownAs(op) {
    let shown = this.boxOf.get(op);
    for (let up = shown?.parent; up?.parent; up = up.parent) if (!this.isOpen(up)) shown = up;
    return shown;
  }

  // Marks the selection, its edges, and the boxes that hold a match of the search.
  mark() {
    const selected = this.shownAs(this.page.selectedIn(this.graph));
    const matches = new Set(this.page.matchesIn(this.graph).map((op) => this.shownAs(op)));
    for (const box of this.shown) {
      box.element.classList.toggle("selected", box === selected);
      box.element.classList.toggle("match", matches.has(box));
    }
    for (const { element, from, to } of this.edges) {
      const isSelected = from === selected || to === selected;
      element.classList.toggle("selected", isSelected);
      if (isSelected) element.parentNode.append(element);
    }
  }

  move(x, y, scale = this.view.scale) {
    this.view = { x, y, scale };
    this.drawing.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  }

  zoom(factor, x = this.canvas.clientWidth / 2, y = this.canvas.clientHeight / 2) {
    const { view } = this;
    const scale = Math.min(4, Math.max(0.02, view.scale * factor));
    const ratio = scale / view.scale;
    this.move(x - (x - view.x) * ratio, y - (y - view.y) * ratio, scale);
  }

  scaleToFit() {
    const { clientWidth, clientHeight } = this.canvas;
    return Math.min(1, clientWidth / this.root.width, clientHeight / this.root.height);
  }

  showTop(scale) {
    const [top] = this.root.children;
    const spare = this.canvas.clientWidth - this.root.width * scale;
    const middle = spare < 0 && top ? top.x + top.width / 2 : this.root.width / 2;
    this.move(this.canvas.clientWidth / 2 - middle * scale, 0, scale);
  }

  bringIntoView(box) {
    const { clientWidth, clientHeight } = this.canvas;
    const { x, y, scale } = this.view;
    const [left, top] = [x + box.x * scale, y + box.y * scale];
    const [right, bottom] = [left + box.width * scale, top + box.height * scale];
    if (scale > 0.5 && left > 0 && top > 0 && right < clientWidth && bottom < clientHeight) return;
    const near = Math.max(scale, 0.8);
    const middle = box.x + box.width / 2;
    this.move(clientWidth / 2 - middle * near, clientHeight / 2 - box.y * near, near);
  }

  // Draws again, and keeps the box with this key where it is on the screen.
  drawAround(key) {
    const before = this.shown.find((box) => box.key === key);
    const [x, y] = before ? [before.x + before.width / 2, before.y] : [];
    const hadFocus = before?.element === document.activeElement;
    this.draw();
    if (!before) return;
    const { view } = this;
    const shift = x - before.x - before.width / 2;
    this.move(view.x + shift * view.scale, view.y + (y - before.y) * view.scale);
    if (hadFocus) before.element.focus({ preventScroll: true });
  }

  listen() {
    const { canvas } = this;
    const onWheel = (event) => {
      event.preventDefault();
      const corner = canvas.getBoundingClientRect();
      const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
      this.zoom(Math.exp(-pixels / 600), event.clientX - corner.left, event.clientY - corner.top);
    };
    canvas.addEventListener("wheel", onWheel, { passive: false });
    let grip = null;
    canvas.addEventListener("pointerdown", (event) => {
      this.wasDragged = false;
      grip = { x: event.clientX, y: event.clientY, view: this.view };
    });
    window.addEventListener("pointermove", (event) => {
      if (!grip) return;
      const [dx, dy] = [event.clientX - grip.x, event.clientY - grip.y];
      this.wasDragged ||= Math.hypot(dx, dy) > 4;
      if (this.wasDragged) this.move(grip.view.x + dx, grip.view.y + dy);
    });
    for (const end of ["pointerup", "pointercancel"]) window.addEventListener(end, () => (grip = null));
  }
}
