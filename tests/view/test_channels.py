"""What the graph tool shows of a staged step."""

import json
import re
from pathlib import Path

import pytest

from mx_rec.compat import tf
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.util.initialize import init
from tests.support.transports import TRANSPORTS
from tests.view.models import graph_command, staged_lookup, two_lookups


def ops_on_page(path):
    """Each op of the last graph: its name, type, stage, and the names of its inputs."""
    graph_command(path, "--html", "page.html")
    text = Path("page.html").read_text("utf-8")
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', text).group(1))
    ops = data["graphs"][-1]["ops"]
    return {
        name: (data["texts"][kind], data["stages"][stage]["id"], [ops[i][0] for i, *_ in inputs])
        for name, kind, stage, inputs, *_ in ops
    }


@pytest.mark.parametrize("name", TRANSPORTS)
def test_each_channel_lies_between_the_planner_and_the_step(name):
    transport = TRANSPORTS[name]
    with transport.machine():
        init(**transport.settings())
        staged_lookup()
        modify_graph_and_start_emb_cache(dump_graph=True)
    text, ops = graph_command(), ops_on_page("export_graph")
    assert re.search(r"swaps +staged, over channels", text)
    Path("export_graph/report.json").rename("aside.json")
    assert re.search(r"swaps +staged, over channels", graph_command())
    ways = dict(re.findall(r"Channel mx_rec_[0-9a-f]+_(\w+)\n  To the (device|host)", text))
    down, up = ["go", "lookup", "0_h2d", "ack"], ["request", "0_d2h"]
    assert ways == {**dict.fromkeys(down, "device"), **dict.fromkeys(up, "host")}

    (planner,) = [op for op, (kind, _, _) in ops.items() if kind == "MxRecPlanner"]
    drawn = {op.rpartition("/")[2]: op for op in ops if ops[op][1] == "channels" and op != planner}
    assert set(drawn) == set(ways)
    for channel in down:
        readers = [op for op, (_, _, inputs) in ops.items() if drawn[channel] in inputs]
        assert ops[drawn[channel]][2] == [planner] and readers
    assert all(ops[drawn[channel]][2] for channel in up)
    assert not [op for op in ops if op.startswith("mx_rec/") and ops[op][1] == "model"]
    records = "Shared memory" if transport.shared_memory else "Channel"
    assert [ops[drawn[each]][0] for each in ("0_h2d", "0_d2h", "go")] == [
        records,
        records,
        "Channel",
    ]
    assert drawn["go"] in ops_on_page("export_graph/new_graph.pbtxt")


def test_a_table_that_swaps_in_the_step_says_why():
    init(**TRANSPORTS["process"].settings())
    two_lookups()
    modify_graph_and_start_emb_cache(dump_graph=True)
    text = graph_command()
    assert re.search(r"swaps +in the step: the table has keys that need 'shift'", text)
    assert "Channel" not in text


def test_the_plug_ins_own_ops_have_their_channels_drawn():
    graph = tf.GraphDef()
    graph.node.add(name="read", op="GetNext").attr["channel_name"].s = b"items_h2d_0"
    sent = graph.node.add(name="write", op="OutfeedEnqueueOp", input=["read"])
    sent.attr["channel_name"].s = b"<b>\xff"
    graph.node.add(name="damaged", op="MxRecChannelCall", input=["read"])
    Path("graph.pb").write_bytes(graph.SerializeToString())
    ops = ops_on_page("graph.pb")
    assert ops["read"][2] == ["items_h2d_0"] and ops["<b>\\xff"] == (
        "Channel",
        "channels",
        ["write"],
    )
