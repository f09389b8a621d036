import json
import re
from pathlib import Path

import pytest

from mx_rec.compat import tf
from mx_rec.compat.saved_models import SavedModel
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.graph.report import Report
from tests.support.models import make_table
from tests.view.models import graph_command, two_lookups

DUMP = Path("export_graph")


@pytest.fixture
def report():
    two_lookups()
    return modify_graph_and_start_emb_cache(dump_graph=True)


def stages_on_page(path=DUMP):
    """For each pane, the stages of the ops of each name."""
    graph_command(path, "--html", "new/page.html")
    text = Path("new/page.html").read_text("utf-8")
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', text).group(1))
    panes = [{} for _ in data["graphs"]]
    for pane, graph in zip(panes, data["graphs"]):
        for name, _, stage, *_ in graph["ops"]:
            pane.setdefault(name, set()).add(data["stages"][stage]["id"])
    return panes


def test_the_text_follows_each_lookup(report):
    _, parsed, shifted, iterator = graph_command().split("\n\n")
    assert re.search(r"way +batch \(IteratorGetNext\)\n +-> parse \(StringToNumber\)\n", parsed)
    assert re.search(r"moved +parse \(StringToNumber\)", parsed)
    assert re.search(r"add \(Add\w*\): It needs 'shift', which reads a variable", shifted)
    for lookup, text in zip(report.lookups, [parsed, shifted]):
        assert lookup.swap_ops[-1] in text.partition("swap ops")[2]
    assert f"=> {report.pipelines[0].new_get_next}:" in iterator.partition("rewired")[2]


def test_json_is_the_report(report):
    text = graph_command(DUMP, "--json", "--html", "page.html")
    assert Report.from_json(text) == report
    assert json.loads(text)["inferred"] is False


@pytest.mark.parametrize("kind", ["initializable", "one_shot"])
def test_the_page_sorts_ops_into_stages(kind):
    two_lookups(getattr(tf.data, f"make_{kind}_iterator"))
    (pipeline,) = modify_graph_and_start_emb_cache(dump_graph=True).pipelines
    before, after = stages_on_page()
    assert (before["batch"], after["batch"]) == ({"input"}, {"unused"})
    assert (before["parse"], after["parse"]) == ({"moved"}, {"moved", "unused"})
    assert after[pipeline.new_get_next] == {"queue"}
    same = {
        "add": "stayed",
        "items": "swap",
        "parsed/positions": "lookup",
        "loss": "model",
        "shift/Assign": "setup",
    }
    for pane in before, after:
        assert {name: pane[name] for name in same} == {name: {same[name]} for name in same}
        assert {"gradient", "update"} <= set.union(*pane.values())


@pytest.mark.parametrize(
    "name", ["g.pbtxt", "g.pb", "g.meta", "meta.pbtxt", "model/saved_model.pb"]
)
def test_a_lone_graph_gives_its_lookups(name, graph):
    table = make_table()
    texts = tf.data.make_initializable_iterator(tf.data.Dataset.from_tensors(["1"])).get_next()
    ids = tf.strings.to_number(texts, tf.int64, name="parse")
    sparse_lookup(table, ids, name="ahead", is_grad=False)
    sparse_lookup(table, -tf.placeholder(tf.int64, [2], "fed"), is_train=False, name="late")
    (rewritten,) = modify_graph_and_start_emb_cache().pipelines
    meta = tf.train.export_meta_graph()
    content = {
        "g.pbtxt": str(graph.as_graph_def()).replace("\n", "\r\n").encode("utf-8-sig"),
        "g.pb": graph.as_graph_def().SerializeToString(),
        "g.meta": meta.SerializeToString(),
        "meta.pbtxt": str(meta).encode(),
        "model/saved_model.pb": SavedModel(meta_graphs=[meta]).SerializeToString(),
    }
    Path("model").mkdir()
    Path(name).write_bytes(content[name])
    path = Path(name).parts[0]

    found = json.loads(graph_command(path, "--json"))
    ahead, late = found["lookups"]
    assert found["inferred"]
    assert [ahead[key] for key in ("name", "table", "is_train")] == ["ahead", "items", True]
    assert ahead["is_prepared_ahead"] and "parse" in ahead["moved"] and ahead["swap_ops"]
    assert [late[key] for key in ("is_train", "is_prepared_ahead")] == [False, False]
    (pipeline,) = found["pipelines"]
    assert (pipeline["get_next"], pipeline["new_get_next"]) == (
        rewritten.get_next,
        rewritten.new_get_next,
    )
    assert late["path"] == ["fed", "Neg", "late/keys"]
    (pane,) = stages_on_page(path)
    assert "moved" in pane["parse"] and pane["Neg"] == {"stayed"}


def test_the_old_graph_alone_says_that_it_is_not_rewritten(report):
    assert "from before the rewrite" in graph_command(DUMP / "old_graph.pbtxt")


def test_a_cut_opens_as_a_graph_of_its_own(report):
    (pane,) = stages_on_page(DUMP / report.pipelines[0].dump)
    assert "parse" in pane


def test_tensorboard_gets_both_graphs(report, graph):
    graph_command(DUMP, "--tensorboard", "logs")
    names = {}
    for run in ("before", "after"):
        (file,) = Path("logs", run).iterdir()
        (data,) = [e.graph_def for e in tf.train.summary_iterator(str(file)) if e.graph_def]
        names[run] = {node.name for node in tf.GraphDef.FromString(data).node}
    assert names["after"] == {op.name for op in graph.get_operations()}
    assert "parse" in names["before"] and report.pipelines[0].new_get_next not in names["before"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it holds no ops"),
        (b'node {\n name: "a"\n op: ', "at line 3"),
        (b"\x0a\xff\x01\x02", "neither UTF-8 text nor a whole binary graph"),
        (b'node { name: "a" }', "an op lacks its name or type"),
        (b'node { name: "a" op: "Neg" input: "b:1" }', "op 'a' reads 'b', which is not there"),
        (b'node { name: "a" op: "NoOp" }' * 2, "two ops are named 'a'"),
        (b"a {" * 5000, "not a readable TensorFlow graph"),
    ],
    ids=lambda value: "",
)
def test_a_broken_file_is_named_with_its_fault(content, message):
    Path("broken.pbtxt").write_bytes(content)
    error = graph_command("broken.pbtxt", status=2)
    assert "broken.pbtxt" in error and message in error


def test_a_path_with_no_graph_says_how_to_make_one():
    assert "dump_graph=True" in graph_command(status=2)
    assert "dump_graph=True" in graph_command(".", status=2)


def test_a_report_that_does_not_fit_is_refused(report):
    path = DUMP / "report.json"
    path.write_text(report.to_json().replace("parsed/keys", "other/keys"))
    assert "from different runs" in graph_command(status=2)
    path.write_text(report.to_json()[:100])
    assert re.search("report.json: .* not valid JSON", graph_command(status=2))


def test_the_page_is_never_written_over_a_graph(report):
    path = DUMP / "new_graph.pbtxt"
    content = path.read_bytes()
    assert "Name an .html file" in graph_command("--html", path, status=2)
    assert path.read_bytes() == content


def test_a_name_cannot_drive_the_terminal(report):
    for path in DUMP.iterdir():
        escape = "\\u001b" if path.suffix == ".json" else "\\033"
        path.write_text(re.sub(r'"parse\b', lambda _, e=escape: f'"{e}[2Jparse', path.read_text()))
    text = graph_command()
    assert "\\x1b[2Jparse" in text and "\x1b" not in text
