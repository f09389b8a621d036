"""Looking ahead leaves no trace, and the rewrite is only an optimization."""

import threading

import numpy as np
import pytest

from mx_rec.compat import functions, tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from tests.rewrite.harness import (
    STEPS,
    both_ways,
    dataset,
    drain,
    one_shot_batch,
    parsed,
    started,
    train_op,
    trained,
    vocabulary,
)
from tests.support.models import TIERS, loss_of, make_table


@pytest.mark.parametrize("tier", TIERS)
def test_prefetched_batches_change_no_key_count_or_row(tier):
    reached = threading.Event()

    def generate():
        for step in range(8):
            yield [0, 0, step + 1]
        reached.set()

    data = tf.data.Dataset.from_generator(generate, tf.int64, [3])
    iterator, table = tf.data.make_initializable_iterator(data), make_table(tier=tier)
    rows = sparse_lookup(
        table, iterator.get_next(), access_and_evict_config={"access_threshold": 2}
    )
    step, everything = train_op(loss_of(rows)), tf.range(10, dtype=tf.int64)
    read, saver = sparse_lookup(table, everything, is_train=False), tf.train.Saver()

    def known_keys():
        return np.flatnonzero(session.run(read).any(axis=1)).tolist()

    report, session = started(True)
    with session:
        session.run(iterator.initializer)
        session.run(step)
        assert reached.wait(60) and report.lookups[0].is_prepared_ahead
        before = session.run(read)
        saver.restore(session, saver.save(session, "./model"))
        np.testing.assert_array_equal(session.run(read), before)
        assert known_keys() == [0]
        # Key 1 is now trained on twice and key 2 once, though both were prefetched twice.
        session.run(iterator.initializer)
        session.run(step)
        session.run(step)
        assert known_keys() == [0, 1]


def test_a_model_that_is_refused_is_not_edited(graph):
    rows = sparse_lookup(make_table(), parsed(one_shot_batch()))
    before = graph.as_graph_def()
    with pytest.raises(ValueError, match="nothing updates it"):
        modify_graph_and_start_emb_cache()
    assert graph.as_graph_def() == before
    step = train_op(loss_of(rows))
    with started(True)[1] as session:
        assert len(drain(session, step)) == STEPS


def test_a_pipeline_that_fails_to_build_stays_in_the_step(monkeypatch):
    def fail(*_):
        raise ValueError("no such function")

    monkeypatch.setattr(functions, "define", fail)
    outcome = both_ways(lambda: trained(parsed(one_shot_batch())))
    assert not outcome.moved and "no such function" in str(outcome.report)
    assert "not rewritten" in outcome.stayed["parse"].reason


def test_a_second_call_changes_nothing(graph):
    trained(parsed(one_shot_batch()))
    report = modify_graph_and_start_emb_cache()
    before = graph.as_graph_def()
    assert modify_graph_and_start_emb_cache() == report
    assert graph.as_graph_def() == before


def test_the_report_gives_each_op_that_stays_its_cause():
    def build():
        keys = parsed(one_shot_batch())
        changing = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, 0, -5, -6, name="map")
        offset = tf.get_variable("offset", [], tf.int64, tf.zeros_initializer(), trainable=False)
        return trained(tf.add(keys, offset, name="shifted"), changing.lookup(keys), keys)

    outcome = both_ways(build)
    assert outcome.stayed["shifted"].reason == "needs 'offset', which reads a variable"
    assert "'offset', before lookup 'items_lookup', stays" in str(outcome.report)
    assert "state that can change" in str(outcome.report)
    assert "parse" in outcome.moved and "parse" not in outcome.stayed


def dense(inputs, units):
    weights = tf.Variable(
        np.random.RandomState(units).randn(inputs.shape[-1], units), dtype=tf.float32
    )
    return tf.tanh(tf.matmul(inputs, weights / 3))


def wide_and_deep(batch):
    ids, wide, deep = parsed(batch), make_table("wide", 1, "ddr"), make_table("deep", 4, "ddr")
    crossed = tf.sparse.cross_hashed([batch["text"][:, None], batch["words"][:, None]], 100)
    hidden = tf.concat([sparse_lookup(deep, ids), sparse_lookup(deep, ids % 7)], 1)
    linear = sparse_lookup(wide, crossed, combiner="sum")
    return (linear + dense(dense(hidden, 8), 1))[:, 0]


def two_towers(batch):
    users, items = make_table("users", key_dtype=tf.string), make_table("items", tier="ddr")
    user = dense(sparse_lookup(users, batch["text"]), 5)
    return tf.reduce_sum(user * dense(sparse_lookup(items, batch["id"] % 9), 5), 1)


def sequence(batch):
    table, words = make_table(tier="ddr"), tf.string_split(batch["words"])
    words = vocabulary([f"w{n}" for n in range(8)]).lookup(words)
    history = tf.sparse.to_dense(words, -1)
    past, target = sparse_lookup(table, history), sparse_lookup(table, parsed(batch) % 9)
    attention = tf.nn.softmax(tf.reduce_sum(past * target[:, None], 2))
    return dense(tf.reduce_sum(past * attention[:, :, None], 1) + target, 1)[:, 0]


@pytest.mark.parametrize("model", [wide_and_deep, two_towers, sequence])
def test_on_and_off_give_the_same_losses(model):
    def build():
        batch = one_shot_batch(dataset().repeat(3))
        labels = tf.cast(batch["id"] % 2, tf.float32)
        loss = tf.losses.sigmoid_cross_entropy(labels, model(batch))
        return loss, train_op(loss)

    outcome = both_ways(build)
    losses = np.reshape([loss for loss, _ in outcome.results], (3, STEPS)).sum(axis=1)
    assert all(outcome.is_ahead) and losses[2] < losses[0]
