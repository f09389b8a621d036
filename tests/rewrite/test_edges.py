"""What the rewrite leaves of the program's own tensors and control dependencies."""

import sys

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.constants.constants import ASCEND_TIMESTAMP
from mx_rec.core.asc.helper import FeatureSpec, get_asc_insert_func
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from tests.rewrite.harness import (
    STEPS,
    both_ways,
    columns,
    dataset,
    drain,
    executed,
    one_shot_batch,
    parsed,
    started,
    train_op,
    trained,
)
from tests.support.models import initialized_session, loss_of, make_table
from tests.support.reference import OPTIMIZERS, ReferenceTable


@pytest.mark.smoke
def test_training_through_the_pipeline_matches_the_formulas():
    table = make_table(tier="ddr", device_vocabulary_size=4)
    loss = loss_of(sparse_lookup(table, parsed(one_shot_batch(dataset().repeat(2)))))
    step = OPTIMIZERS["adam"][0]().minimize(loss, var_list=[table.variable])
    reference, ids = ReferenceTable(table, "adam"), columns()["id"]
    report, session = started(True)
    with session:
        losses = [value for value, _ in drain(session, [loss, step])]
    expected = [reference.train(ids[start : start + 4]) for start in [*range(0, 22, 4)] * 2]
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert report.lookups[0].is_prepared_ahead


def test_the_step_runs_one_get_next_and_nothing_that_moved():
    batch = one_shot_batch()
    keys = parsed(batch)
    with tf.control_dependencies([batch["row"]]):
        fetches = trained(keys), keys * 2, batch["row"] + 1
    with started(True)[1] as session:
        types = list(executed(session, fetches).values())
    assert types.count("IteratorGetNext") == 1
    assert not {"StringToNumber", "MxRecPrepare", "MakeIterator", "TensorDataset"} & set(types)


@pytest.mark.releases
def test_old_tensors_give_the_same_batch_and_consume_no_other():
    batch = one_shot_batch()
    keys = parsed(batch)
    fetches = trained(keys), keys + 0, keys, batch["id"], batch["row"]
    with started(True)[1] as session:
        assert session.run(batch["row"]).tolist() == [0, 1, 2, 3]
        steps = drain(session, fetches)
    for _, new_keys, old_keys, ids, _ in steps:
        assert new_keys.tolist() == old_keys.tolist() == ids.tolist()
    assert np.concatenate([step[-1] for step in steps]).tolist() == list(range(4, 22))


def test_feeding_a_bypassed_tensor_is_an_error():
    batch, modulus = one_shot_batch(), tf.constant(7, tf.int64)
    keys = parsed(batch)
    overridable = tf.placeholder_with_default(keys % modulus, [None])
    rows = trained(overridable)["rows"][0]
    with started(True)[1] as session:
        for tensor, value in ((batch["text"], ["1"]), (keys, [1]), (modulus, 3)):
            with pytest.raises(ValueError, match="may not be fed"):
                session.run(rows, {tensor: value})
        assert session.run(rows, {overridable: [1]}).shape == (1, 4)


@pytest.mark.parametrize("waiter", ["moves", "stays"])
def test_an_assert_fails_its_own_batch_and_no_other(waiter, control_flow):
    def build():
        batch = one_shot_batch()
        offset = (
            tf.constant(1, tf.int64) if waiter == "moves" else tf.Variable(1, False, dtype=tf.int64)
        )
        with tf.control_dependencies(
            [tf.assert_none_equal(batch["row"], np.int64(9), message="no nine")]
        ):
            keys = batch["id"] + offset
        return trained(keys)["rows"], batch["row"]

    def run(session, fetches):
        first = session.run(fetches)
        types.append(set(executed(session, fetches).values()))
        with pytest.raises(tf.errors.InvalidArgumentError, match="no nine"):
            session.run(fetches)
        return [first, *drain(session, fetches)]

    types = []
    assert len(both_ways(build, run).results) == STEPS - 2
    assert "NotEqual" in types[0] and "NotEqual" not in types[1]


@pytest.mark.releases
def test_a_cond_with_two_results_is_computed_once(control_flow):
    def build():
        batch = one_shot_batch()

        def branch():
            shared = parsed(batch)
            return shared + 1, tf.cast(shared, tf.float32)

        keys, dense = tf.cond(batch["id"][0] > 90, branch, lambda: (batch["id"], tf.zeros([1])))
        return trained(keys), dense * 2

    def run(session, fetches):
        types.append(set(executed(session, fetches).values()))
        return drain(session, fetches)

    types = []
    assert both_ways(build, run).is_ahead == [True]
    assert not {"StringToNumber", "Switch", "StatelessIf", "If"} & types[1]


@pytest.mark.releases
def test_a_cond_that_is_differentiated_stays_whole(control_flow):
    def build():
        ids, scale = parsed(one_shot_batch()), tf.Variable(1.0, use_resource=True)

        def branch():
            shared = ids + 1
            return shared, scale * tf.cast(shared, tf.float32)

        keys, dense = tf.cond(ids[0] > 90, branch, lambda: (ids, tf.zeros([1])))
        loss = loss_of(sparse_lookup(make_table(), keys)) + tf.reduce_mean(dense)
        return loss, train_op(loss)

    outcome = both_ways(build)
    assert outcome.is_ahead == [False] and "parse" in outcome.moved


@pytest.mark.releases
def test_a_lookup_inside_a_loop_has_its_keys_prepared_ahead(control_flow):
    def build():
        keys, table = parsed(one_shot_batch()), make_table()

        def body(i, total):
            return i + 1, total + loss_of(sparse_lookup(table, keys)) + tf.cast(keys[0], tf.float32)

        _, loss = tf.while_loop(lambda i, _: i < 2, body, [0, 0.0])
        return loss, train_op(loss)

    assert all(both_ways(build).is_ahead)


@pytest.mark.releases
def test_imported_switches_stay_in_the_step(control_flow):
    with tf.Graph().as_default() as other:
        ids = tf.placeholder(tf.int64, [None], "ids")
        tf.identity(tf.cond(ids[0] > 90, lambda: ids + 1, lambda: ids * 2), "keys")

    def build():
        ids = {"ids:0": parsed(one_shot_batch())}
        return trained(*tf.import_graph_def(other.as_graph_def(), ids, ["keys:0"]))

    outcome = both_ways(build)
    assert outcome.is_ahead == [control_flow == "function"] and "parse" in outcome.moved


def test_keys_prepared_by_hand_are_not_prepared_again():
    spec = FeatureSpec("id", table_name="items")

    def build():
        batch = one_shot_batch(dataset().map(get_asc_insert_func([spec])))
        loss = loss_of(sparse_lookup(make_table(), spec, batch=batch))
        return loss, train_op(loss)

    outcome = both_ways(build)
    assert outcome.is_ahead == [True]
    assert "MxRecPrepare" not in {op.type for op in outcome.graph.get_operations()}


def test_timestamps_belong_to_the_batch_that_is_trained():
    def build():
        batch, table = one_shot_batch(), make_table()
        tf.add_to_collection(ASCEND_TIMESTAMP, batch["row"])
        rows = sparse_lookup(
            table, batch["row"] + 1, access_and_evict_config={"eviction_threshold": 6}
        )
        return train_op(loss_of(rows)), table.sharding.evict(table.shard())

    def run(session, model):
        for _ in range(3):
            session.run(model[0])
        return [session.run(model[1])]

    assert both_ways(build, run).results == [4]


def test_a_model_can_grow_and_be_rewritten_again():
    batch, table = one_shot_batch(), make_table()
    keys = parsed(batch)
    rows = sparse_lookup(table, keys, is_grad=False)
    modify_graph_and_start_emb_cache()
    with tf.control_dependencies([rows]):
        again = sparse_lookup(table, batch["id"] + 0, is_train=False)
    report = modify_graph_and_start_emb_cache()
    assert "an earlier call" in str(report)
    with initialized_session() as session:
        steps = drain(session, [rows, again])
    assert len(steps) == STEPS
    for trained_rows, read_rows in steps:
        np.testing.assert_array_equal(trained_rows, read_rows)


def diamonds(count):
    keys = one_shot_batch()["id"]
    for _ in range(count):
        keys = tf.maximum(tf.abs(keys), tf.negative(keys))
    return trained(keys)


def test_a_thousand_diamonds_move():
    fetches = diamonds(1000)
    report, session = started(True)
    with session:
        assert session.run(fetches)["rows"][0].shape == (4, 4)
    assert len(report.pipelines[0].moved) > 3000


def test_the_work_grows_linearly():
    def calls(size):
        with tf.Graph().as_default():
            keys = one_shot_batch()["id"]
            for _ in range(5 * size):  # Every lookup needs all of these.
                keys = tf.maximum(tf.abs(keys), tf.negative(keys))
            trained(*(keys + offset for offset in range(size)))
            events = []
            sys.setprofile(lambda frame, event, _: event == "call" and events.append(None))
            try:
                modify_graph_and_start_emb_cache()
            finally:
                sys.setprofile(None)
        return len(events)

    assert calls(50) < 10 * calls(5)
