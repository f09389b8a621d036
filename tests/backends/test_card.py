"""Tables under the plug-in's clustering, on the emulated card."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec import emulator
from mx_rec.backends import ascend
from mx_rec.compat import tf
from mx_rec.constants.constants import ASCEND_TIMESTAMP
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.modifier import GraphModifierHook, modify_graph_and_start_emb_cache
from mx_rec.optimizers import for_tables
from mx_rec.optimizers.accumulation import AccumulatingOptimizer
from mx_rec.optimizers.base import CustomizedOptimizer
from mx_rec.optimizers.gradient_descent import create_hash_optimizer
from mx_rec.util.initialize import init
from tests.backends.programs import STEPS, build_program
from tests.support.models import (
    Model,
    ids_placeholder,
    initialized_session,
    loss_of,
    make_table,
    started_session,
    zipf_batches,
)
from tests.support.reference import OPTIMIZERS, ReferenceTable

KEYS = np.arange(300)
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(autouse=True, params=["dynamic", "static"])
def on_card(request, card):
    init(use_dynamic=request.param == "dynamic")


def card_session():
    return started_session(ascend.session_config())


@pytest.mark.smoke
def test_every_kind_of_op_gives_what_the_cpu_does():
    def results(config):
        program = build_program()
        with initialized_session(config) as session:
            session.run(program.initializer)
            losses = [session.run(program.step)[0] for _ in range(STEPS)]
            session.run(program.upkeep)
            return losses, session.run(program.upkeep[0])

    losses, rows = results(ascend.session_config())
    init(backend="cpu")
    with tf.Graph().as_default():
        expected_losses, expected_rows = results(None)
    assert_allclose(losses, expected_losses, **CLOSE)
    assert_allclose(rows, expected_rows, **CLOSE)


@pytest.mark.releases
def test_an_optimizers_step_count_is_initialized_saved_and_restored():
    model, batches = Model(make_table(tier="ddr"), "adam"), zipf_batches(6)
    reference, saver = ReferenceTable(model.table, "adam"), tf.train.Saver()
    with card_session() as session:
        losses = model.train(session, batches[:3])
        path = saver.save(session, "./model")
    with tf.Session(config=ascend.session_config()) as session:
        saver.restore(session, path)
        losses += model.train(session, batches[3:])
    assert_allclose(losses, list(map(reference.train, batches)), **CLOSE)


class _Descent(tf.train.Optimizer, CustomizedOptimizer):
    """Reads the variable with a plain gather, as Rec SDK's optimizers do."""

    def __init__(self):
        super().__init__(False, "Descent")

    def _apply_sparse(self, grad, var):
        new = tf.gather(var, grad.indices) - 0.25 * grad.values
        return tf.scatter_update(var, grad.indices, new)


@pytest.mark.releases
@pytest.mark.parametrize("is_custom", [False, True])
def test_the_cache_is_read_and_updated_in_place(is_custom):
    table = make_table(device_vocabulary_size=100_000)
    model = Model(table, _Descent() if is_custom else "adagrad")
    reference = ReferenceTable(table)
    with card_session() as session, emulator.recording() as runs:
        for keys in np.arange(24).reshape(3, 8) % 10:
            if is_custom:
                before = session.run(model.rows, {model.ids: keys})
                expected = before - 0.25 * (before - 1)
            else:
                reference.train(keys)
                expected = reference.read(keys)
            model.train(session, [keys])
            assert_allclose(session.run(model.rows, {model.ids: keys}), expected, **CLOSE)
    assert max(run.bytes_to_host + run.bytes_to_card for run in runs) < 10_000
    assert all("GatherV2" in run.card_ops.values() for run in runs)
    assert not any("ScatterUpdate" in run.host_ops.values() for run in runs)


def test_several_uses_of_a_table_share_a_run():
    table = make_table(tier="ddr")
    ids = [ids_placeholder() for _ in range(4)]
    trained = [sparse_lookup(table, each) for each in ids[:2]]
    read = [sparse_lookup(table, each, is_train=False) for each in ids[2:]]
    step = OPTIMIZERS["adagrad"][0]().minimize(tf.add_n(list(map(loss_of, trained))))
    reference = ReferenceTable(table)
    with card_session() as session:
        earlier = np.zeros(0, np.int64)
        for keys in zipf_batches(8, (2, 12)):
            feeds = dict(zip(ids, [*keys, earlier, earlier[::-1]]))
            expected = reference.read(earlier)
            _, rows = session.run([trained, read], feeds)
            assert_allclose(rows, [expected, expected[::-1]], **CLOSE)
            session.run(step, feeds)
            reference.train(keys)
            earlier = keys.ravel()
        # Each still runs without the others' feeds.
        assert_allclose(
            session.run(trained[1], {ids[1]: earlier}), reference.read(earlier), **CLOSE
        )
        assert_allclose(session.run(read[1], {ids[3]: KEYS}), reference.read(KEYS), **CLOSE)
    assert table.stats()["swapped_out"] > 0


def test_two_updates_in_no_order_are_both_made():
    table, ids = make_table(tier="ddr", emb_initializer=tf.zeros_initializer()), ids_placeholder()
    rows = sparse_lookup(table, ids)
    pairs = list(zip(tf.gradients(tf.reduce_sum(rows), table.variable), [table.variable]))
    steps = [create_hash_optimizer(rate, weight_decay=0).apply_gradients(pairs) for rate in (1, 2)]
    batches = zipf_batches(6)
    with card_session() as session:
        for keys in batches:
            session.run(steps, {ids: keys})
            session.run(steps[0], {ids: keys})
        uses = np.bincount(batches.ravel())[keys]
        assert_array_equal(session.run(rows, {ids: keys})[..., 0], -4 * uses)


def test_gathers_at_a_gradients_indices_need_no_order_with_the_update():
    table, ids = make_table(tier="ddr"), ids_placeholder()
    rows = sparse_lookup(table, ids)
    (gradient,) = tf.gradients(loss_of(rows), table.variable)
    optimizer = for_tables(tf.train.AdagradOptimizer(0.5, 0.25))
    step = optimizer.apply_gradients([(gradient, table.variable)])
    first = gradient.indices[:1]
    slot = tf.gather(optimizer.get_slot(table.variable, "accumulator"), first)
    unordered = tf.gather(table.variable, tf.cast(first, tf.int64)[:, None])[0]
    with tf.control_dependencies([step]):
        after = tf.gather(table.variable, first)
    read = sparse_lookup(table, ids, is_train=False)
    with card_session() as session:
        assert_array_equal(session.run(slot, {ids: [0]}), [[0.25] * 4])
        for key in range(40):
            old, either, new = session.run([rows, unordered, after], {ids: [key]})
            assert_array_equal(new, session.run(read, {ids: [key]}))
            assert either.tolist() in (old.tolist(), new.tolist()) and (old != new).all()


def test_an_update_that_does_not_finish_has_not_happened(graph):
    model, (first, second) = Model(make_table(tier="ddr")), zipf_batches(2)
    reference = ReferenceTable(model.table)
    start_asc_pipeline()
    (finish,) = [op for op in graph.get_operations() if op.type == "MxRecMirrorFinish"]
    with card_session() as session:
        model.train(session, [first])
        session.run(finish.control_inputs, {model.ids: first})
        losses = model.train(session, [first, second])
    assert_allclose(losses, list(map(reference.train, [first, first, second]))[1:], **CLOSE)


def _rows_through_a_history(config, make_optimizer):
    """Two sessions train, fail, evict, save, restore each other's tables and start again."""
    table, ids = make_table(device_vocabulary_size=12, host_vocabulary_size=99), ids_placeholder()
    time, scale = tf.placeholder(tf.int64, []), tf.placeholder_with_default(1.0, [])
    tf.add_to_collection(ASCEND_TIMESTAMP, time)
    rule = {"access_threshold": 1, "eviction_threshold": 4}
    rows = sparse_lookup(table, ids, access_and_evict_config=rule)
    step = make_optimizer().minimize(loss_of(tf.debugging.check_numerics(rows * scale, "bad")))
    read, saver = sparse_lookup(table, np.arange(16), is_train=False), tf.train.Saver()
    start_asc_pipeline()
    with table.building():
        evict = table.sharding.evict(table.shard())
    random, seen = np.random.RandomState(0), []
    with initialized_session(config) as first, initialized_session(config) as second:
        for now, event in enumerate("tTttfttstTeTRTtFTtettrttiteTSTrtt"):
            session = second if event.isupper() else first
            feeds = {ids: random.randint(0, 16, 8), time: 1000 + now}
            if event in "tT":
                seen.append(session.run([rows, step], feeds)[0])
            elif event in "fF":
                with pytest.raises(tf.errors.InvalidArgumentError, match="bad"):
                    session.run(step, {**feeds, scale: np.nan})
            elif event in "sS":
                saver.save(session, "./model", write_meta_graph=False)
            elif event in "rR":
                saver.restore(session, "./model")
            else:
                session.run(evict if event == "e" else table.variable.initializer)
        seen += [first.run(read), second.run(read)]
    return np.concatenate(seen)


@pytest.mark.parametrize(
    "make_optimizer",
    [OPTIMIZERS["adam"][0], lambda: for_tables(tf.train.AdagradOptimizer(0.5))],
    ids=["built_in", "stock"],
)
def test_no_row_is_stale_whatever_came_before(make_optimizer):
    rows = _rows_through_a_history(ascend.session_config(), make_optimizer)
    init(backend="cpu")
    with tf.Graph().as_default():
        assert_allclose(rows, _rows_through_a_history(None, make_optimizer), **CLOSE)


@pytest.mark.parametrize("use_resource", [False, True])
def test_accumulation_changes_dense_variables_only_in_its_last_run(use_resource):
    table, ids = make_table(), ids_placeholder()
    weight = tf.Variable(1.0, use_resource=use_resource)
    step = tf.Variable(0, trainable=False, use_resource=use_resource)
    loss = 3 * weight + tf.reduce_sum(sparse_lookup(table, ids, is_grad=False))
    optimizer = AccumulatingOptimizer(tf.train.MomentumOptimizer(1.0, 0.5), 2)
    train_op = optimizer.minimize(loss, step, [weight])
    with card_session() as session:
        seen = []
        for _ in range(4):
            session.run(train_op, {ids: [1]})
            seen.append(session.run([weight, step]))
    assert seen == [[1, 0], [-5, 1], [-5, 1], [-14, 2]]


def test_the_hook_leaves_an_iterator_that_the_program_has_started():
    iterator = tf.data.make_initializable_iterator(tf.data.Dataset.range(5).batch(1))
    keys = iterator.get_next()
    rows = sparse_lookup(make_table(), keys, is_grad=False)
    modify_graph_and_start_emb_cache()
    hook = GraphModifierHook()
    hook.begin()
    with initialized_session(ascend.session_config()) as session:
        session.run(iterator.initializer)
        assert [session.run([keys, rows])[0][0] for _ in range(2)] == [0, 1]
        hook.after_create_session(session, None)
        assert session.run([keys, rows])[0][0] == 2
