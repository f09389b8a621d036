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
        html("span", { class: "faint file" }, `${graph.file}, ${counted(graph.size, "op")}`),
        button("−", "Zoom out", () => this.zoom(1 / 1.3)),
        button("+", "Zoom in", () => this.zoom(1.3)),
        button("Fit", "Show everything", () => this.showTop(this.scaleToFit())),
      ),
      this.canvas,
    );
    this.listen();
  }

  isOpen = (box) => this.page.open.has(box.key);

  captions(box) {
    const label = box.isStage ? (this.graph.stage_labels[box.stage.id] ?? box.label) : shorten(box.label);
    if (box.op) return [label, shorten(box.op.type)];
    const count = counted(box.count, "op");
    return [`${this.isOpen(box) ? "▾" : "▸"} ${label}`, box.copies ? `${count}, ${box.copies} copied` : count];
  }

  sizeOf = (box) => {
    const [label, detail] = this.captions(box);
    return { width: 20 + Math.max(widthOf(label, "600 12px"), widthOf(detail, "10px")), height: 34 };
  };

  draw() {
    this.edges = visibleEdges(this.boxOf, (op) => this.shownAs(op));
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

  selectedBox() {
    return this.shownAs(this.page.selectedIn(this));
  }

  // Marks the selection, its edges, and the boxes that hold a match of the search.
  mark() {
    const selected = this.selectedBox();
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

  // `x` is counted from the pane's middle, so that a pane of another width shows the same place.
  move(changes) {
    const { x, y, scale } = (this.view = { ...this.view, ...changes });
    this.drawing.setAttribute("transform", `translate(${x + this.canvas.clientWidth / 2} ${y}) scale(${scale})`);
  }

  zoom(factor, x = 0, y = this.canvas.clientHeight / 2) {
    const { view } = this;
    const scale = Math.min(4, Math.max(0.02, view.scale * factor));
    const ratio = scale / view.scale;
    this.move({ x: x - (x - view.x) * ratio, y: y - (y - view.y) * ratio, scale });
  }

  scaleToFit() {
    const { clientWidth, clientHeight } = this.canvas;
    return Math.min(1, clientWidth / this.root.width, clientHeight / this.root.height);
  }

  showTop(scale) {
    const [top] = this.root.children;
    const spare = this.canvas.clientWidth - this.root.width * scale;
    const middle = spare < 0 && top ? top.x + top.width / 2 : this.root.width / 2;
    this.move({ x: -middle * scale, y: 0, scale });
  }

  bringIntoView(box) {
    const { clientWidth, clientHeight } = this.canvas;
    const { x, y, scale } = this.view;
    const [left, top] = [clientWidth / 2 + x + box.x * scale, y + box.y * scale];
    const [right, bottom] = [left + box.width * scale, top + box.height * scale];
    if (scale > 0.5 && left > 0 && top > 0 && right < clientWidth && bottom < clientHeight) return;
    const near = Math.max(scale, 0.8);
    const middle = box.x + box.width / 2;
    this.move({ x: -middle * near, y: clientHeight / 2 - box.y * near, scale: near });
  }

  // Where the boxes are on the screen. First comes the one with this key, then the selected one if
  // it is in sight, and then the closed ones from the middle outwards.
  places(key) {
    const { x, y, scale } = this.view;
    const [halfWidth, halfHeight] = [this.canvas.clientWidth / 2, this.canvas.clientHeight / 2];
    const selected = this.selectedBox();
    const places = this.shown.map((box) => {
      const place = { key: box.key, x: x + (box.x + box.width / 2) * scale, y: y + box.y * scale };
      const away = Math.max(Math.abs(place.x) / halfWidth, Math.abs(place.y / halfHeight - 1));
      const rank = box.key === key ? 0 : box === selected && away < 1 ? 1 : box.isOpen ? 3 : 2;
      return { ...place, away, rank, hasFocus: box.element === document.activeElement };
    });
    return places.sort((a, b) => a.rank - b.rank || a.away - b.away);
  }

  // Draws again, and keeps the first of `places` that is still shown where it was.
  drawAt(places) {
    this.draw();
    const { scale } = this.view;
    const boxes = new Map(this.shown.map((box) => [box.key, box]));
    const place = places.find(({ key }) => boxes.has(key));
    if (!place) return this.showTop(scale);
    const box = boxes.get(place.key);
    this.move({ x: place.x - (box.x + box.width / 2) * scale, y: place.y - box.y * scale });
    if (place.hasFocus) box.element.focus({ preventScroll: true });
  }

  listen() {
    const { canvas } = this;
    new ResizeObserver(() => this.move({})).observe(this.element);
    const pointOf = (event) => {
      const { left, top, width } = canvas.getBoundingClientRect();
      return { x: event.clientX - left - width / 2, y: event.clientY - top };
    };
    const onWheel = (event) => {
      event.preventDefault();
      const { x, y } = pointOf(event);
      this.zoom(Math.exp((-event.deltaY * (event.deltaMode ? 30 : 1)) / 600), x, y);
    };
    canvas.addEventListener("wheel", onWheel, { passive: false });
    // One pointer drags, and two pinch.
    const grips = new Map();
    canvas.addEventListener("pointerdown", (event) => {
      this.wasDragged = grips.size > 0;
      grips.set(event.pointerId, pointOf(event));
    });
    window.addEventListener("pointermove", (event) => {
      const from = grips.get(event.pointerId);
      if (!from) return;
      const to = pointOf(event);
      const apart = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);
      this.wasDragged ||= apart(from, to) > 4;
      if (!this.wasDragged) return;
      const other = [...grips.values()].find((grip) => grip !== from);
      grips.set(event.pointerId, to);
      if (other) this.zoom(apart(to, other) / (apart(from, other) || 1), other.x, other.y);
      else this.move({ x: this.view.x + to.x - from.x, y: this.view.y + to.y - from.y });
    });
    for (const end of ["pointerup", "pointercancel"]) {
      window.addEventListener(end, (event) => grips.delete(event.pointerId));
    }
  }
}
