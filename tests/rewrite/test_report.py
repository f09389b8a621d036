"""The report, and the files of `dump_graph=True`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import text_format

from mx_rec.compat import tf
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.graph.report import Report
from tests.rewrite.harness import one_shot_batch, parsed, trained


def nodes_of(path):
    return {node.name: node for node in text_format.Parse(path.read_text(), tf.GraphDef()).node}


@pytest.fixture
def report():
    keys = parsed(one_shot_batch())
    trained(keys, tf.unique(keys).idx + 1)
    return modify_graph_and_start_emb_cache(dump_graph=True)


def test_the_report_agrees_with_the_dumps(report, tmp_path):
    folder = tmp_path / "export_graph"
    (pipeline,), (first, second) = report.pipelines, report.lookups
    assert pipeline.dump == "cut_graph_IteratorGetNext.pbtxt"
    old, cut, new = (
        nodes_of(folder / n) for n in ("old_graph.pbtxt", pipeline.dump, "new_graph.pbtxt")
    )
    assert Report.from_json((folder / "report.json").read_bytes()) == report

    assert first.path[:2] == ("IteratorGetNext", "parse") and first.path[-1] == first.keys
    assert "parse" in first.moved and "parse" not in second.moved
    assert second.shares_with == (first.name,) and first.prepare == second.prepare
    assert cut[first.prepare].op == "MxRecPrepare" and {*pipeline.moved, *pipeline.copied} <= set(
        cut
    )
    assert all(source.split(":")[0] in cut for node in cut.values() for source in node.input)
    assert first.swap_ops and all(name in new and name not in old for name in first.swap_ops)
    assert new[pipeline.new_get_next].op == "IteratorGetNext" and pipeline.rewired
    for edge in pipeline.rewired:
        assert edge.new in (new[edge.consumer].input[edge.index] + end for end in ("", ":0"))


def test_a_folder_that_cannot_be_written_stops_the_rewrite_first(tmp_path):
    trained(parsed(one_shot_batch()))
    (tmp_path / "export_graph").write_text("a file")
    with pytest.raises(OSError, match="dump_graph=True cannot write"):
        modify_graph_and_start_emb_cache(dump_graph=True)
    assert modify_graph_and_start_emb_cache().lookups[0].is_prepared_ahead


def test_a_damaged_report_is_refused(report):
    text = report.to_json()
    fields = json.loads(text)
    for damaged, message in [
        (text[:-5], "not valid JSON"),
        (b"\xff\x00\x80", "not valid JSON"),
        ("[]", "not a report"),
        (json.dumps({**fields, "version": 2}), "version 2"),
        (json.dumps({**fields, "lookups": [{"name": 1}]}), "report.lookups.name"),
    ]:
        with pytest.raises(ValueError, match=message):
            Report.from_json(damaged)
    windows = text.replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        assert Report.from_json(windows.encode(encoding)) == report


def test_reading_a_report_needs_no_tensorflow():
    code = "import sys, mx_rec.graph.report; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
