// The panels beside the graphs: the lookups, the search's results and the details.

const MAX_LISTED = 50;

// A list that shows its first entries, and more on request.
function listOf(items, render) {
  const list = html("ul", {});
  const extend = (start) => {
    const end = start ? start + 10 * MAX_LISTED : MAX_LISTED;
    list.append(...items.slice(start, end).map((item) => html("li", {}, render(item))));
    if (end >= items.length) return;
    const click = () => (more.remove(), extend(end));
    const more = html("li", {}, html("button", { class: "link", click }, `${items.length - end} more…`));
    list.append(more);
  };
  extend(0);
  return list;
}

function section(title, items, render) {
  return items.length ? [html("h3", {}, title), listOf(items, render)] : [];
}

function opLink(page, op, suffix = "") {
  const attributes = { class: `link op-link stage-${op.stage.id}`, click: () => page.select(op) };
  const type = !op.name.includes(op.type) && html("span", { class: "faint" }, op.type);
  return html("button", attributes, op.name + suffix, " ", type);
}

function namedLink(page, name) {
  const op = page.find(name);
  return op ? opLink(page, op) : name;
}

function lookupList(page) {
  return listOf([null, ...page.lookups], (lookup) => {
    const attributes = { class: "choice", click: () => page.focusOn(lookup) };
    const button = lookup
      ? html("button", attributes, lookup.name, html("span", { class: "faint" }, lookup.summary))
      : html("button", attributes, "Whole graph");
    page.choices.set(lookup, button);
    return button;
  });
}

function searchResults(page, lookups, ops) {
  if (!lookups.length && !ops.length) return [html("p", { class: "faint" }, "Nothing matches.")];
  const choose = (lookup) => html("button", { class: "link", click: () => page.focusOn(lookup) }, lookup.name);
  return [
    ...section(counted(lookups.length, "lookup"), lookups, choose),
    ...section(counted(ops.length, "op"), ops, (op) => opLink(page, op)),
  ];
}

function overview(page) {
  const help =
    "Choose a lookup to follow its keys. Click a stack to unfold it, and an op for its details. " +
    "Drag to pan, and scroll to zoom.";
  return [
    html("p", { class: "faint" }, help),
    ...section("Iterators", page.pipelines, ({ get_next, summary }) => [
      namedLink(page, get_next),
      html("p", {}, summary),
    ]),
  ];
}

function lookupDetails(page, lookup) {
  const link = (name) => namedLink(page, name);
  return [
    html("h2", {}, lookup.name),
    html("p", {}, lookup.summary),
    ...section("Way of the keys", lookup.path, link),
    ...section("Stayed in the step", lookup.stayed, ([name, why]) => [link(name), html("p", {}, why)]),
    ...section("Moved into the dataset", lookup.moved, link),
    ...section("Swap ops", lookup.swap_ops, link),
    ...section("Shares ops with", lookup.shares_with, (name) => name),
  ];
}

function opDetails(page, op) {
  const facts = [
    ["type", op.type],
    ["stage", op.graph.stage_labels[op.stage.id] ?? op.stage.label],
    ["graph", op.graph.title],
    ["device", op.device],
  ].filter(([, value]) => value);
  const table = (rows) =>
    html("dl", {}, rows.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
  const input = ({ op: source, output, isRewired }) => [
    opLink(page, source, output && output !== "0" ? `:${output}` : ""),
    !output && html("span", { class: "tag" }, output === "" ? "implied" : "control"),
    isRewired && html("span", { class: "tag rewired" }, "rewired"),
  ];
  return [
    html("h2", {}, op.name),
    op.note && html("p", { class: `note stage-${op.stage.id}` }, op.note),
    table(facts),
    ...section("Inputs", op.inputs, input),
    ...section("Used by", [...new Set(op.consumers)], (consumer) => opLink(page, consumer)),
    op.attributes.length > 0 && html("h3", {}, "Attributes"),
    table(op.attributes),
  ].filter(Boolean);
}
