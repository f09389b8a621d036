"""The page, in headless Chromium, from local files and with no network."""

import itertools
import os
import shutil
from pathlib import Path

import pytest

from mx_rec.compat import tf
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from tests.examples.processes import run
from tests.view.models import graph_command, two_lookups

pytestmark = pytest.mark.one_release

# Each box in a pane: its kind, its caption, its tooltip and its place.
BOXES = """return [...arguments[0].querySelectorAll(".box")].map((box) => ({
  kind: box.getAttribute("class"), label: box.querySelector("text").textContent,
  name: box.querySelector("title").textContent, element: box,
  ...box.querySelector("rect:last-of-type").getBoundingClientRect().toJSON()}))"""


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, path):
        graph_command(path, "--html", "page.html")
        self.driver.get(Path("page.html").resolve().as_uri())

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
    flags += ["host-resolver-rules=MAP * ~NOTFOUND"] + ["no-sandbox"] * (os.geteuid() == 0)
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # Given the driver's path, Selenium downloads nothing and reports nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as started:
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
