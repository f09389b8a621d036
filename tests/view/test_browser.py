"""The page, in headless Chromium, from local files and with no network."""

import itertools
import os
import re
import shutil
from pathlib import Path

import pytest

from mx_rec.compat import tf
from mx_rec.graph import ConvertHook
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.util.initialize import init
from tests.examples.processes import run
from tests.view.models import MODELS, graph_command, many_lookups, staged_lookup, two_lookups

# Each box in a pane: its kind, its caption, its tooltip and its place.
BOXES = """return [...arguments[0].querySelectorAll(".box")].map((box) => ({
  kind: box.getAttribute("class"), label: box.querySelector("text").textContent,
  name: box.querySelector("title").textContent, element: box,
  ...box.querySelector("rect:last-of-type").getBoundingClientRect().toJSON()}))"""

# Chooses each lookup in turn, and unfolds the boxes that fit a selector. A dead end is a box in the
# last pane that no edge leaves.
EACH_LOOKUP = """
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const nameOf = (box) => box.querySelector("title").textContent;
const click = (element) => element.dispatchEvent(new MouseEvent("click"));
return all("#lookups li .choice").map((choice) => {
  click(choice);
  for (let box; (box = document.querySelector(`.box.folded${arguments[0]}`)); ) click(box);
  const pane = all(".pane").at(-1);
  const starts = all(".edge path", pane).map((path) => path.getPointAtLength(0));
  const isLeft = (box) => {
    const {e: x, f: y} = box.transform.baseVal[0].matrix;
    const {width, height} = box.querySelector("rect:last-of-type").getBBox();
    return starts.some((at) => Math.hypot(at.x - x - width / 2, at.y - y - height) < 1);
  };
  const lines = (list) => all("li", list).map((item) => item.textContent);
  return {
    name: document.querySelector("#details h2").textContent,
    choice: choice.textContent,
    heading: choice.closest("ul").previousSibling.textContent,
    facts: Object.fromEntries(all("#details h3").map((h) => [h.textContent, lines(h.nextSibling)])),
    moved: all(".pane").map((each) => all(".box.op.stage-moved", each).map(nameOf).sort()),
    dead_ends: all(".box:not(.open)", pane).filter((box) => !isLeft(box)).map(nameOf),
  };
});"""
TITLES = {
    "The program's dataset": "dataset",
    "Way of the keys": "way",
    "Moved into the dataset": "moved",
    "Stayed in the step": "stayed",
    "Shares ops with": "shares with",
}


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, path):
        """Gives what the command printed."""
        printed = graph_command(path, "--html", "page.html")
        self.load(Path("page.html"))
        return printed

    def load(self, page):
        self.driver.get("about:blank")
        self.driver.get(page.resolve().as_uri())

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def text(self, selector):
        return self.all(selector)[0].text

    def boxes(self, pane, kind=""):
        boxes = self.driver.execute_script(BOXES, self.all(".pane")[pane])
        return [box for box in boxes if set(kind.split()) <= set(box["kind"].split())]

    def box(self, pane, label):
        return next(box for box in self.boxes(pane) if box["label"].lstrip("▸▾ ") == label)

    def search(self, keys):
        self.all("#search")[0].send_keys(keys)

    def each_lookup(self, unfolded):
        return self.driver.execute_script(EACH_LOOKUP, unfolded)

    def tick(self, label):
        next(each for each in self.all("label") if each.text.startswith(label)).click()

    def view(self):
        """All that a user sees."""
        boxes = [
            (box["kind"], box["name"], round(box["x"]), round(box["y"]))
            for pane in (0, 1)
            for box in self.boxes(pane)
        ]
        ticks = [box.is_selected() for box in self.all("[type=checkbox]")]
        return boxes, ticks, self.text("aside"), self.all("#search")[0].get_property("value")


@pytest.fixture(scope="module")
def driver():
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver_path = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver_path):
        pytest.skip("needs chromium and chromedriver: apt-get install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = ["headless=new", "window-size=1500,1050", "disable-gpu", "disable-dev-shm-usage"]
    flags += ["disable-background-networking", "disable-component-update", "disable-sync"]
    flags += ["disable-ipc-flooding-protection"]  # A script chooses lookups faster than a user.
    flags += ["host-resolver-rules=MAP * ~NOTFOUND"] + ["no-sandbox"] * (os.geteuid() == 0)
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # Given the driver's path, Selenium downloads nothing and reports nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as started:
        started.set_script_timeout(600)  # One script goes through 200 lookups.
        yield started


@pytest.fixture
def browser(driver):
    yield Browser(driver)
    # A script's error would be here, and so would anything that the page tried to fetch.
    assert driver.get_log("browser") == []


@pytest.fixture(scope="module")
def dlrm_dump(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dlrm")
    run("dlrm/train.py", "--rows", 50, "--dump-graph", cwd=directory)
    return directory / "export_graph"


@pytest.fixture
def dlrm(browser, dlrm_dump):
    browser.open(dlrm_dump)
    return browser


@pytest.fixture(scope="module")
def many_files(tmp_path_factory):
    """The report on 200 lookups, and the page and the text of their dump and of its lone graph."""
    directory = tmp_path_factory.mktemp("many")
    with pytest.MonkeyPatch.context() as patch, tf.Graph().as_default() as graph:
        patch.chdir(directory)
        many_lookups()
        report = modify_graph_and_start_emb_cache(dump_graph=True)
        Path("lone.pb").write_bytes(graph.as_graph_def().SerializeToString())
        shown = {
            path: (directory / f"{path}.html", graph_command(path, "--html", f"{path}.html"))
            for path in ("export_graph", "lone.pb")
        }
    return report, shown


@pytest.fixture
def many(browser, many_files):
    browser.load(many_files[1]["export_graph"][0])
    return browser


def facts_in(printed):
    """For each lookup or iterator in the terminal's text, the lines under each title."""
    found = {}
    for block in printed.strip().split("\n\n")[1:]:
        head, *lines = block.split("\n")
        facts = found[head.split()[1].rstrip(":")] = {}
        for line in lines[head.startswith("Iterator") :]:
            if line[:15].strip():
                own = facts[line[:15].strip()] = []
            own.append(line[15:])
    return found


def names_in(lines):
    return [re.match(r"(-> )?([^ :]+)", line).group(2) for line in lines]


def assert_no_overlap(boxes):
    closed = [box for box in boxes if "open" not in box["kind"].split()]
    for a, b in itertools.combinations(closed, 2):
        beside = a["right"] <= b["left"] or b["right"] <= a["left"]
        assert beside or a["bottom"] <= b["top"] or b["bottom"] <= a["top"], (a["name"], b["name"])


def test_before_and_after_stand_side_by_side_with_their_stages_in_order(dlrm):
    assert "2 of 2 lookups prepared in the dataset" in dlrm.text("header")
    assert max(box["right"] for box in dlrm.boxes(0)) < min(box["left"] for box in dlrm.boxes(1))
    step = ["Lookup", "Model", "Gradients", "Update"]
    first = [["Input", "Can move"], ["Input", "In the dataset", "New iterator", "Table and swap"]]
    for pane in (0, 1):
        tops = [dlrm.box(pane, label)["top"] for label in first[pane] + step]
        assert tops == sorted(set(tops))
        assert_no_overlap(dlrm.boxes(pane))
    colours = [
        label.value_of_css_property("border-top-color") for label in dlrm.all("#stages label")
    ]
    (rect,) = dlrm.all(".pane:last-child .frame.outer.stage-moved")
    assert len(set(colours[:8])) == 8
    assert rect.value_of_css_property("stroke")[4:-1] in colours[1]
    assert dlrm.all(".pane:last-child .edge.rewired")


def test_a_scope_unfolds_in_both_panes_and_folds_again(dlrm):
    counts = [len(dlrm.boxes(pane)) for pane in (0, 1)]
    dlrm.box(1, "Gradients")["element"].click()
    for pane in (0, 1):
        assert len(dlrm.boxes(pane)) > counts[pane]
        assert_no_overlap(dlrm.boxes(pane))
    dlrm.box(1, "Gradients")["element"].click()
    assert [len(dlrm.boxes(pane)) for pane in (0, 1)] == counts


def test_a_lookup_shows_its_own_way_and_a_click_gives_details(dlrm):
    next(choice for choice in dlrm.all(".choice") if choice.text.startswith("train/")).click()
    assert not [box for box in dlrm.boxes(1) if box["name"].startswith("eval")]
    assert dlrm.boxes(1, "op stage-moved") and not dlrm.boxes(1, "stage-gradient")
    name = "train/hashing/StringToHashBucketFast"
    next(box for box in dlrm.boxes(1) if box["name"] == name)["element"].click()
    for expected in (name, "It runs in the dataset", "num_buckets", str(2**63 - 1)):
        assert expected in dlrm.text("#details")
    assert [box["name"] for pane in (0, 1) for box in dlrm.boxes(pane, "selected")] == [name, name]


def test_search_uncovers_an_op_that_is_folded_or_hidden(dlrm):
    dlrm.search("TOP_MLP/logit/bias/assign")
    assert "top_mlp/logit/bias/Assign" in dlrm.text("#results")
    dlrm.search("\n")
    (box,) = dlrm.boxes(1, "op selected match stage-setup")
    pane = dlrm.all(".pane")[1].rect
    assert pane["x"] < box["left"] < box["right"] < pane["x"] + pane["width"]
    assert pane["y"] < box["top"] < box["bottom"] < pane["y"] + pane["height"]
    dlrm.search(" no-such-word")
    assert dlrm.text("#results") == "Nothing matches."


def test_dragging_pans_and_the_wheel_zooms(dlrm):
    from selenium.webdriver import ActionChains

    start = dlrm.box(0, "Input")
    ActionChains(dlrm.driver).drag_and_drop_by_offset(start["element"], 60, 40).perform()
    moved = dlrm.box(0, "Input")
    assert (moved["x"] - start["x"], moved["y"] - start["y"]) == pytest.approx((60, 40), abs=1)
    assert "folded" in moved["kind"]
    wheel = "arguments[0].dispatchEvent(new WheelEvent('wheel', {deltaY: -300}))"
    dlrm.driver.execute_script(wheel, dlrm.all("svg")[0])
    assert dlrm.box(0, "Input")["width"] > 1.5 * start["width"]


def test_an_op_that_stayed_says_why(browser):
    two_lookups()
    modify_graph_and_start_emb_cache(dump_graph=True)
    browser.open("export_graph")
    browser.search("add\n")
    assert "It needs 'shift', which reads a variable" in browser.text("#details")
    assert browser.boxes(1, "selected stage-stayed")


def test_a_variable_that_was_not_converted_says_why(browser):
    rows = tf.nn.embedding_lookup(tf.get_variable("v", [9, 2]), [1])
    tf.train.AdamOptimizer().minimize(tf.reduce_sum(rows))
    ConvertHook(min_rows=9, dump_graph=True).begin()
    browser.open("export_graph")
    assert "'v' [9, 2] stays: it is trained by Adam" in browser.text("body")


def test_a_lookup_leaves_out_the_moved_ops_of_the_others(browser):
    two_lookups()
    modify_graph_and_start_emb_cache(dump_graph=True)
    browser.open("export_graph")
    for choice, has_square in zip(browser.all(".choice")[1:], [False, True]):
        choice.click()
        for pane in (0, 1):
            names = {box["name"] for box in browser.boxes(pane, "op stage-moved")}
            assert "parse" in names and ("Square" in names) == has_square


def test_names_stay_text(browser):
    names = [
        "</script><b id=made>x</b>",
        "<!--<script>",
        '"><b id=made>',
        "$data",
        "__proto__",
        "a//",
    ]
    graph = tf.GraphDef()
    for name in names:
        node = graph.node.add(name=name, op=name, device=name, input=[names[0]])
        node.attr[name].s = name.encode()
    Path("<b id=made>.pb").write_bytes(graph.SerializeToString())
    browser.open("<b id=made>.pb")
    for name in names:
        browser.search(f"{name}\n")
        assert browser.text("#details h2") == name
        assert [box["name"] for box in browser.boxes(0, "selected")] == [name]
        assert not browser.all("#made")
        browser.all("#search")[0].clear()


def test_a_graph_of_50_000_ops_opens_and_any_op_can_be_reached(browser):
    graph = tf.GraphDef()
    graph.node.add(name="op_0", op="Placeholder")
    for i in range(1, 50_000):
        graph.node.add(
            name=f"op_{i}", op="Add", input=[f"op_{i - 1}", f"op_{i * 7919 % 49_999 % i}"]
        )
    Path("large.pb").write_bytes(graph.SerializeToString())
    browser.open("large.pb")
    assert "50,000 ops" in browser.text("header")
    browser.search("op_43210\n")
    assert [box["name"] for box in browser.boxes(0, "op selected")] == ["op_43210"]
    assert len(browser.boxes(0)) < 100


@pytest.mark.parametrize("path", ["export_graph", "lone.pb"])
def test_the_page_agrees_with_the_report_on_each_of_200_lookups(browser, many_files, path):
    report, (page, printed) = many_files[0], many_files[1][path]
    browser.load(page)
    moved = f"{len(report.pipelines[0].moved)} ops"
    assert f"190 of 200 lookups prepared in the dataset, and {moved} moved" in browser.text(
        "header"
    )
    assert moved in browser.box(-1, "In the dataset")["element"].text

    shown, told = browser.each_lookup(".stage-moved"), facts_in(printed)
    order = [f"field_{index}" for table in range(20) for index in range(table, 200, 20)]
    assert [each["name"] for each in shown] == order
    lookups = {lookup.name: lookup for lookup in report.lookups}
    for each in shown:
        lookup = lookups[each["name"]]
        facts = {TITLES.get(title, title): lines for title, lines in each["facts"].items()}
        assert facts == told[lookup.name]
        assert each["heading"] == f"{lookup.table} 10 lookups"
        assert f"{len(lookup.moved)} moved, {len(lookup.stayed)} stayed" in each["choice"]
        assert names_in(facts["dataset"]) == ["TensorDataset"]
        assert names_in(facts["way"]) == list(lookup.path)
        assert names_in(facts["moved"]) == list(lookup.moved)
        assert set(names_in(facts.get("stayed", []))) == {stay.op for stay in lookup.stayed}

        is_late = not lookup.is_prepared_ahead
        assert ("prepared in the step" in each["choice"]) == ("because" in facts) == is_late
        if is_late:
            assert "needs 'shift', which reads a variable" in facts["because"][-1]
            is_held = bool(re.search("shares table 'table_7'.* field_7,", facts["because"][0]))
            assert is_held == (lookup.name != "field_7")
        own = sorted(set(lookup.path) & set(report.pipelines[0].moved))
        assert each["moved"][-1] == (own if is_late else sorted([*own, lookup.prepare]))
        assert each["moved"][:-1] in ([], [own])
        assert len(each["dead_ends"]) == 1  # The lookup's result.


@pytest.mark.parametrize("model", MODELS)
def test_each_op_on_a_lookups_way_leads_to_its_result(browser, graph, model):
    MODELS[model]()
    report = modify_graph_and_start_emb_cache(dump_graph=True)
    lookups = {lookup.name: lookup for lookup in report.lookups}
    Path("lone.pb").write_bytes(graph.as_graph_def().SerializeToString())
    for path in ("export_graph", "lone.pb"):
        browser.open(path)
        for each in browser.each_lookup(""):
            lookup = lookups[each["name"]]
            assert each["dead_ends"] == [lookup.output]
            assert set(lookup.moved) <= set(each["moved"][-1])
        for pipeline in [each for each in report.pipelines if each.new_get_next]:
            browser.all(".choice")[0].click()
            browser.all("#details h2 a")[report.pipelines.index(pipeline)].click()
            assert f"REPLACED BY\n{pipeline.new_get_next}" in browser.text("#details")


def test_the_overview_has_the_iterators_facts(browser):
    two_lookups()
    modify_graph_and_start_emb_cache(dump_graph=True)
    told = facts_in(browser.open("export_graph"))["batch"]
    assert [item.text for item in browser.all("#details li")] == told["dataset"] + told["rewired"]


def test_a_filter_leaves_the_lookups_that_are_prepared_in_the_step(many):
    many.tick("Only the 10 lookups")
    names = [choice.text.split()[0] for choice in many.all("#lookups li")]
    assert names == [f"field_{index}" for index in range(7, 200, 20)]


def test_an_op_that_was_replaced_selects_its_replacement(many):
    for pane, old, new in [
        (0, "IteratorGetNext", "mx_rec/pipeline/IteratorGetNext"),
        (1, "IteratorV2", "mx_rec/pipeline/iterator"),
        (0, "field_3/MxRecRefuse", "mx_rec/table_3/MxRecFetchInPlace"),
    ]:
        many.all("#search")[0].clear()
        many.search(f"{(old, new)[pane]}\n")
        assert [box["name"] for side in (0, 1) for box in many.boxes(side, "selected")] == [
            old,
            new,
        ]


def test_a_run_holds_the_same_ops_on_both_sides(many):
    many.box(0, "Can move")["element"].click()
    runs = [[box["name"] for box in many.boxes(pane, "folded stage-moved")] for pane in (0, 1)]
    assert len(runs[0]) > 5 and runs[0] == runs[1]
    many.search("hash_150\n")
    ops = [{box["name"] for box in many.boxes(pane, "op stage-moved")} for pane in (0, 1)]
    assert "hash_150" in ops[0] and ops[0] == ops[1]


def test_enter_takes_an_exact_name_first(many):
    for query, name in [
        ("FIELD_12", "field_12"),
        ("table_1", "table_1"),
        ("ield_199", "field_199"),
    ]:
        many.all("#search")[0].clear()
        many.search(f"{query}\n")
        assert many.text("#details h2") == name
    many.search("\ue00c")  # Esc. The list returns, at the lookup.
    chosen, shown = many.all("#lookups .chosen")[0].rect, many.all("#lookups")[0].rect
    assert shown["y"] < chosen["y"] < shown["y"] + shown["height"]


def test_ticking_a_stage_keeps_the_place(many):
    def places():
        boxes = [box for pane in (0, 1) for box in many.boxes(pane, "op selected")]
        return [box[side] for box in boxes for side in ("x", "y", "width")]

    many.search("field_150/positions\n")
    start = places()
    assert len(start) == 6
    for label in ("Constants", "Input", "Set-up", "Constants"):
        many.tick(label)
        assert places() == pytest.approx(start, abs=1)


def test_back_and_reload_keep_the_view(many):
    many.tick("Only the")
    many.search("field_27\n")
    many.tick("Constants")
    many.all(".bar button")[0].click()
    many.box(1, "New iterator")["element"].click()
    first = many.view()
    many.all("#details a")[1].click()
    second, address = many.view(), many.driver.current_url
    assert second != first
    for step, view in [("refresh", second), ("back", first), ("forward", second)]:
        getattr(many.driver, step)()
        assert many.view() == view

    many.driver.get("about:blank")
    many.driver.get(address)
    assert many.text("#details h2") == "IteratorGetNext"
    assert many.text(".chosen").startswith("field_27")


def test_a_phone_gives_each_graph_its_whole_width(browser, many_files):
    def command(name, **arguments):
        browser.driver.execute_cdp_cmd(name, arguments)

    screen = {"width": 390, "height": 844, "deviceScaleFactor": 1, "mobile": True}
    command("Emulation.setDeviceMetricsOverride", **screen)
    try:
        browser.load(many_files[1]["export_graph"][0])
        assert browser.driver.execute_script("return document.documentElement.scrollWidth") == 390
        for canvas in browser.all(".pane svg"):
            assert canvas.rect["width"] > 380 and canvas.rect["height"] > 400
        start = browser.box(0, "Input")
        for kind, spread in [("touchStart", 30), ("touchMove", 60)]:
            fingers = [{"x": 195 + side * spread, "y": start["y"]} for side in (-1, 1)]
            command("Input.dispatchTouchEvent", type=kind, touchPoints=fingers)
        command("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
        assert browser.box(0, "Input")["width"] == pytest.approx(2 * start["width"], rel=0.05)
    finally:
        command("Emulation.clearDeviceMetricsOverride")


def test_a_staged_step_shows_its_channels(browser):
    init(device="CPU:0")
    staged_lookup()
    modify_graph_and_start_emb_cache(dump_graph=True)
    browser.open("export_graph")
    boxes = {box["label"]: box for box in browser.boxes(1, "op stage-channels")}
    assert {"request", "go", "ack", "lookup", "0_h2d", "0_d2h"} <= set(boxes)
    assert not browser.boxes(0, "stage-channels")
    boxes["0_h2d"]["element"].click()
    assert "To the device: the records that enter the cache." in browser.text("#details")
