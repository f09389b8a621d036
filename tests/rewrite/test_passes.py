"""The rewrite plans all its passes before it applies one."""

import logging

import pytest

from mx_rec.compat import tf
from mx_rec.graph import modify_graph_and_start_emb_cache, rewrite
from mx_rec.util.initialize import init
from tests.rewrite.harness import STEPS, dataset, drain, parsed, started, trained


def refusing(error):
    def refuse(context):
        assert context.pipelines
        raise error

    return [*rewrite.PASSES, refuse]


def definitions(graph):
    return {node.name: node for node in graph.as_graph_def().node}


@pytest.mark.parametrize(
    "make", [tf.data.make_one_shot_iterator, tf.data.make_initializable_iterator]
)
def test_a_refusal_by_the_last_pass_edits_nothing(make, graph, monkeypatch):
    init(max_steps=2)
    iterator = make(dataset())
    keys = parsed(iterator.get_next())
    fetches = trained(keys)
    start = [] if make is tf.data.make_one_shot_iterator else iterator.initializer
    before = definitions(graph)
    with monkeypatch.context() as patch, pytest.raises(TypeError, match=r"^No\.\n.* pass 'refuse'"):
        patch.setattr(rewrite, "PASSES", refusing(TypeError("No.")))
        modify_graph_and_start_emb_cache()
    after = definitions(graph)
    assert {name: after[name] for name in before} == before
    with tf.Session() as session:
        session.run(start)
        assert len(drain(session, keys)) == STEPS

    report, session = started(True)
    with session:
        session.run(start)
        assert len(drain(session, fetches)) == 2 and report.lookups[0].is_prepared_ahead


def test_an_error_with_a_message_of_its_own_making_keeps_it(monkeypatch, caplog):
    trained(parsed(tf.data.make_one_shot_iterator(dataset()).get_next()))
    monkeypatch.setattr(rewrite, "PASSES", refusing(OSError(2, "No")))
    with pytest.raises(FileNotFoundError, match=r"^\[Errno 2\] No$"):
        modify_graph_and_start_emb_cache()
    assert "planning its pass 'refuse'" in caplog.text


def test_each_plan_is_logged(caplog):
    init(max_steps=2)
    iterator = tf.data.make_initializable_iterator(dataset())
    trained(parsed(iterator.get_next()))
    with caplog.at_level(logging.DEBUG, "mx_rec"):
        modify_graph_and_start_emb_cache()
    for part in ("bind ['items_lookup']", "cap [('IteratorGetNext', 2)]", "'parse'"):
        assert part in caplog.text
    assert f"initializers ['{iterator.initializer.name}']" in caplog.text
