// The panels beside the graphs: the lookups, the search's results and the details.

const MAX_LISTED = 50;
// The terminal's short titles, in full.
const TITLES = {
  way: "Way of the keys",
  moved: "Moved into the dataset",
  stayed: "Stayed in the step",
  "shares with": "Shares ops with",
  dataset: "The program's dataset",
};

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

function link(address, kind, act, ...children) {
  const click = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    act();
  };
  return html("a", { href: address, class: `link ${kind}`, click }, ...children);
}

function opLink(page, op, suffix = "") {
  const type = !op.name.includes(op.type) && [" ", html("span", { class: "faint" }, `(${op.type})`)];
  return link(addressOf(null, op), `op-link stage-${op.stage.id}`, () => page.select(op), op.name + suffix, type);
}

function namedLink(page, name) {
  const op = page.find(name);
  return op ? opLink(page, op) : name;
}

function lookupLink(page, name) {
  const lookup = page.lookupNamed.get(name);
  return lookup ? link(addressOf(lookup), "lookup-link", () => page.focusOn(lookup), name) : name;
}

// What text.py says of a lookup or an iterator.
function factsOf(page, facts) {
  const part = (each) => (Array.isArray(each) ? (each[0] === "op" ? namedLink : lookupLink)(page, each[1]) : each);
  return facts.flatMap(([title, lines]) => section(TITLES[title] ?? title, lines, (line) => line.map(part)));
}

function inStepMark(lookup) {
  return lookup.is_in_step && html("span", { class: "in-step stage-stayed" }, "prepared in the step");
}

function choice(page, lookup) {
  const captions = lookup
    ? [lookup.name, " ", inStepMark(lookup), html("span", { class: "faint" }, lookup.summary)]
    : ["Whole graph"];
  return Object.assign(html("button", { class: "choice", click: () => page.focusOn(lookup) }, captions), { lookup });
}

function inStepFilter(page) {
  const count = page.lookups.filter((lookup) => lookup.is_in_step).length;
  return count ? [html("label", {}, page.onlyInStep, `Only the ${counted(count, "lookup")} prepared in the step`)] : [];
}

function lookupList(page, lookups) {
  const byTable = new Map(lookups.map(({ table }) => [table, []]));
  for (const lookup of lookups) byTable.get(lookup.table).push(html("li", {}, choice(page, lookup)));
  const tables = [...byTable].flatMap(([table, items]) => [
    html("h3", { class: "table" }, table, " ", html("span", { class: "faint" }, counted(items.length, "lookup"))),
    html("ul", {}, items),
  ]);
  return [choice(page, null), ...tables];
}

function searchResults(page, lookups, ops, opsFirst) {
  if (!lookups.length && !ops.length) return [html("p", { class: "faint" }, "Nothing matches.")];
  const sections = [
    section(counted(lookups.length, "lookup"), lookups, (lookup) => choice(page, lookup)),
    section(counted(ops.length, "op"), ops, (op) => opLink(page, op)),
  ];
  return (opsFirst ? sections.reverse() : sections).flat();
}

function overview(page) {
  const help =
    "Choose a lookup to follow its keys. Click a stack to unfold it, and an op for its details. " +
    "Drag to pan, and scroll or pinch to zoom.";
  const iterators = page.pipelines.flatMap(({ get_next, summary, facts }) => [
    html("h2", { class: "iterator" }, "Iterator ", namedLink(page, get_next)),
    html("p", {}, summary),
    ...factsOf(page, facts),
  ]);
  const variables = section("Big embedding variables", page.variables, (line) => line);
  return [html("p", { class: "faint" }, help), ...variables, ...iterators];
}

function lookupDetails(page, lookup) {
  const title = html("h2", {}, lookup.name);
  return [title, html("p", {}, lookup.summary, " ", inStepMark(lookup)), ...factsOf(page, lookup.facts)];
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
  const input = ({ op: source, output, isRewired, origins }) => [
    opLink(page, source, output && output !== "0" ? `:${output}` : ""),
    !output && html("span", { class: "tag" }, output === "" ? "implied" : "control"),
    isRewired && html("span", { class: "tag rewired" }, "rewired"),
    ...origins.map((origin) => html("p", {}, "from ", opLink(page, origin))),
  ];
  return [
    html("h2", {}, op.name),
    op.note && html("p", { class: `note stage-${op.stage.id}` }, op.note),
    table(facts),
    ...section("Replaced by", page.replacing(op.name), (name) => namedLink(page, name)),
    ...section("Replaces", page.replacedBy(op.name), (name) => namedLink(page, name)),
    ...section("Inputs", op.inputs, input),
    ...section("Used by", [...new Set(op.consumers)], (consumer) => opLink(page, consumer)),
    op.attributes.length > 0 && html("h3", {}, "Attributes"),
    table(op.attributes),
  ].filter(Boolean);
}
