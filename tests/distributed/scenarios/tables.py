"""Several ranks equal one process on the joined batch."""

import os
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec import distributed
from mx_rec.backends import ascend, npu
from mx_rec.compat import tf
from mx_rec.constants import constants
from mx_rec.core.asc.helper import FeatureSpec, get_asc_insert_func
from mx_rec.core.embedding import sparse_lookup
from mx_rec.core.feature_process import EvictHook
from mx_rec.distributed import collectives
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.native.ops import may_be_lazy
from mx_rec.optimizers import adagrad_by_addr, for_tables, gradient_descent
from mx_rec.optimizers.accumulation import AccumulatingOptimizer
from mx_rec.util.initialize import init
from tests.distributed.scenarios import (
    RANK,
    RANKS,
    from_list,
    mine,
    one_thread,
    scenario,
    until_end,
)
from tests.support.card import emulated_card
from tests.support.models import (
    TIERS,
    Model,
    ids_placeholder,
    loss_of,
    make_table,
    started_session,
    zipf_batches,
)
from tests.support.reference import OPTIMIZERS, ReferenceTable, each_optimizer_with, initial_rows

KEYS = np.arange(300)
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def reader(table):
    return sparse_lookup(table, KEYS, is_train=False)


def trained(table, batches, optimizer="adagrad"):
    reference = ReferenceTable(table, optimizer)
    for batch in batches:
        reference.train(batch)
    return reference.read(KEYS)


def exchanges():
    return distributed.traffic()["exchanges"]


@scenario(ranks=(2, 3))
def every_optimizer_and_tier_in_three_exchanges():
    batches = zipf_batches(40)
    keys = tf.data.make_one_shot_iterator(from_list(mine(batches))).get_next()
    kinds = each_optimizer_with(TIERS)
    sizes = {"ssd": {"host_vocabulary_size": 8}}
    tables = [make_table(f"{o}_{tier}", tier=tier, **sizes.get(tier, {})) for o, tier in kinds]
    steps = [
        OPTIMIZERS[optimizer][0]().minimize(loss_of(sparse_lookup(t, keys)), var_list=[t.variable])
        for t, (optimizer, _) in zip(tables, kinds)
    ]
    reads = [reader(table) for table in tables]
    with tf.train.MonitoredTrainingSession(hooks=[GraphModifierHook()], config=one_thread()) as s:
        before = exchanges()
        for _ in batches:
            s.run(steps)
        if tables[0].backend.cache_on_host:  # Staged tables also agree on their plans.
            assert exchanges() - before == 3 * len(batches)
        for table, (optimizer, tier), rows in zip(tables, kinds, s.run(reads)):
            assert_allclose(rows, trained(table, batches, optimizer), **CLOSE, err_msg=str(table))
            assert 0 < table.size() < np.unique(batches).size
            assert (table.stats()["swapped_out"] > 0) == (tier != "cache")
        assert tables[-1].stats()["ssd_keys"] > 0


@scenario(ranks=(2, 3, 4), marks=["smoke", "gpu_path"])
def smoke():
    model, batches = Model(), zipf_batches(3)
    total = collectives.allreduce(model.loss)
    with started_session(one_thread()) as session:
        reference = ReferenceTable(model.table)
        for batch, own in zip(batches, mine(batches)):
            loss, _ = session.run([total, model.train_op], {model.ids: own})
            assert loss == pytest.approx(reference.train(batch), rel=1e-4)
        assert_allclose(model.read(session), reference.read(KEYS), **CLOSE)
    if model.table.backend.cache_on_host:
        (update,) = (op for op in model.loss.graph.get_operations() if op.type == "MxRecUpdate")
        assert sum(map(may_be_lazy, update.inputs)) == 1, "The update does not make the sums."


@scenario(ranks=(3,), marks=["gpu_path"])
def extreme_keys_padding_and_empty_batches():
    keys = np.array([-(2**63), 2**63 - 1, 0, -2, 7, -1])
    model = Model(make_table(padding_keys=[7]))
    with started_session() as session:
        model.train(session, [keys if RANK != 1 else keys[:0], keys[:0]])
        reference = ReferenceTable(model.table)
        reference.train(np.tile(keys, 2))
        reference.rows[7] = initial_rows(model.table, 7)
        assert_allclose(model.read(session, keys), reference.read(keys), **CLOSE)
        assert model.read(session, []).shape == (0, 4)


@scenario(ranks=(3,), marks=["gpu_path"])
def replicas_stay_identical_and_averaging_divides():
    batches = zipf_batches(10)
    replicated = Model(make_table("replicated", tier="ddr", is_dp=True))
    table = make_table("averaged", all2all_gradients_op="sum_gradients_and_div_by_ranksize")
    averaged = Model(table)
    copies = collectives.allgather(reader(replicated.table)[None])
    with started_session() as session:
        replicated.train(session, mine(batches))
        averaged.train(session, mine(batches))
        rows = session.run(copies)
        assert (rows == rows[0]).all() and replicated.table.size() == np.unique(batches).size
        assert_allclose(rows[0], trained(replicated.table, batches), **CLOSE)
        reference = ReferenceTable(table)
        for batch in batches:
            reference.update(batch, (reference.lookup(batch) - 1) / RANKS)
        assert_allclose(averaged.read(session), reference.read(KEYS), **CLOSE)


@scenario(ranks=(3,), cases=[(False,), (True,)], marks=["gpu_path"])
def admission_counts_and_the_clock_span_the_ranks(is_dp):
    time = tf.placeholder(tf.int64, [])
    tf.add_to_collection(constants.ASCEND_TIMESTAMP, time)
    rule = {"access_threshold": 3, "eviction_threshold": 100}
    model = Model(make_table(is_dp=is_dp), access_and_evict_config=rule)
    # A hook that goes by the clock fires on one rank and not on another.
    hooks = [EvictHook(True, 1e-9)] if RANK == 1 or not is_dp else []
    with tf.train.MonitoredTrainingSession(hooks=[GraphModifierHook(), *hooks]) as session:

        def held_after(keys, now):
            session.run(model.train_op, {model.ids: np.int64(keys), time: now})
            distributed.barrier()
            held = np.flatnonzero(model.read(session, range(40)).any(1)).tolist()
            distributed.barrier()
            return held

        everywhere = list(range(10, 30))
        assert held_after([*everywhere, *[[1, 2], [1, 3, 3, 3], []][RANK]], 0) == [3, *everywhere]
        assert held_after([1] if RANK == 2 else [], 50) == [1, 3, *everywhere]
        held_after([], 120 if RANK == 0 else 0)
        assert held_after([], 0) == [1]


@scenario(marks=["releases", "gpu_path"])
def placeholders_share_exchanges_and_dependent_keys_add_two():
    first, second, third = (make_table(name) for name in "abc")
    ids, batches = [ids_placeholder(), ids_placeholder()], zipf_batches(6)
    rows = sparse_lookup(first, ids[0])
    dependent = ids[0] + tf.cast(tf.reduce_sum(rows) * 0, tf.int64)
    results = [rows, sparse_lookup(second, ids[1]), sparse_lookup(third, dependent)]
    results.append(sparse_lookup(first, dependent + 1))
    sparse_lookup(second, ids[1] + 1)  # It gives no gradient, so FTRL must not move its rows.
    step = OPTIMIZERS["ftrl"][0]().minimize(tf.add_n([loss_of(each) for each in results]))
    reads = [reader(table) for table in (first, second, third)]
    with started_session(one_thread()) as session:
        before = exchanges()
        for batch in mine(batches):
            session.run(step, dict.fromkeys(ids, batch))
        assert exchanges() - before == 5 * len(batches)
        actual = session.run(reads)
    both = np.concatenate([batches, batches + 1], 1)
    assert_allclose(actual[0], trained(first, both, "ftrl"), **CLOSE)
    assert_allclose(actual[2], trained(third, batches, "ftrl"), **CLOSE)
    reference = ReferenceTable(second, "ftrl")
    for batch in batches:
        reference.lookup(batch + 1)
        reference.train(batch)
    assert_allclose(actual[1], reference.read(KEYS), **CLOSE)


@scenario(
    cases=[(way,) for way in ("stock", "by_address", "in_cond", "by_hand", "pooled")],
    marks=["releases", "gpu_path"],
)
def other_ways_to_train(way):
    batches, table = zipf_batches(6), make_table(tier="ddr")
    dataset = from_list(mine(batches)).map(lambda keys: {"items": keys})
    if way == "by_hand":
        dataset = dataset.map(get_asc_insert_func([FeatureSpec("items")]))
    batch = tf.data.make_one_shot_iterator(dataset).get_next()
    if way == "pooled":
        rows = sparse_lookup(table, tf.reshape(batch["items"], [-1, 1]), combiner="sum")
    else:
        rows = sparse_lookup(table, batch["items"], batch=batch)
    optimizer = OPTIMIZERS["adagrad"][0]()
    if way == "stock":
        optimizer = for_tables(tf.train.AdagradOptimizer(0.1, 0.5))
    if way == "by_address":
        unique_rows = tf.get_collection(constants.ASCEND_SPARSE_LOOKUP_LOCAL_EMB)
        addresses = tf.get_collection(constants.ASCEND_SPARSE_LOOKUP_ID_OFFSET)
        optimizer = adagrad_by_addr.create_hash_optimizer_by_address(0.1, 0.5)
        step = optimizer.apply_gradients(zip(tf.gradients(loss_of(rows), unique_rows), addresses))
    elif way == "in_cond":
        pairs = optimizer.compute_gradients(loss_of(rows))
        was_function_style = tf.control_flow_v2_enabled()
        if table.backend.name != "cpu":  # An accelerator refuses the function style.
            tf.disable_control_flow_v2()
        step = tf.cond(tf.size(rows) > 0, lambda: optimizer.apply_gradients(pairs), tf.no_op)
        if was_function_style:
            tf.enable_control_flow_v2()
    else:
        step = optimizer.minimize(loss_of(rows), var_list=[table.variable])
    read = reader(table)
    with started_session() as session:
        assert len(until_end(session, step)) == len(batches)
        assert_allclose(session.run(read), trained(table, batches), **CLOSE)


@scenario()
def keys_prepared_by_hand_are_reported_as_ahead_though_nothing_moves():
    table, dataset = make_table(), from_list(mine(zipf_batches(1))).map(lambda ids: {"items": ids})
    dataset = dataset.map(get_asc_insert_func([FeatureSpec("items")]))
    batch = tf.data.make_one_shot_iterator(dataset).get_next()
    sparse_lookup(table, batch["items"], batch=batch, is_grad=False)
    hook = GraphModifierHook(modify_graph=False)
    hook.begin()
    assert [lookup.is_prepared_ahead for lookup in hook.report.lookups] == [True]


@scenario(marks=["gpu_path"])
def accumulation():
    batches = zipf_batches(6)
    model = Model(optimizer=AccumulatingOptimizer(OPTIMIZERS["adagrad"][0](), 2))
    with started_session() as session:
        model.train(session, mine(batches))
        assert_allclose(model.read(session), trained(model.table, batches.reshape(3, -1)), **CLOSE)


@scenario(marks=["releases", "gpu_path"])
def a_read_built_before_the_training_lookup_sees_every_shard():
    table, batches = make_table(), zipf_batches(3)
    early, keys = reader(table), tf.constant(KEYS)
    in_loop = tf.map_fn(
        lambda key: sparse_lookup(table, key, is_train=False), keys[:9], tf.float32, back_prop=False
    )
    model = Model(table)
    with started_session() as session:
        model.train(session, mine(batches))
        assert_allclose(session.run(early), trained(table, batches), **CLOSE)
        assert_allclose(session.run(in_loop), trained(table, batches)[:9], **CLOSE)


@scenario(ranks=(3,), marks=["gpu_path"])
def a_table_holds_as_many_keys_as_its_size_and_a_full_one_fails_the_step_everywhere():
    sgd = gradient_descent.create_hash_optimizer(0.5)
    model = Model(make_table(device_vocabulary_size=300), sgd)
    with started_session() as session:
        model.train(session, mine([KEYS]))
        before = model.read(session)
        errors = []
        for key in range(300, 3000, 3):
            try:
                model.train(session, [[key + RANK]])
            except tf.errors.OpError as error:
                errors.append(error)
                break
        (error,) = errors
        is_full = isinstance(error, tf.errors.ResourceExhaustedError)
        assert is_full or "The step failed on rank" in error.message
        assert_array_equal(model.read(session), before)
        model.train(session, mine([KEYS]))
        assert_allclose(model.read(session), (before + 1) / 2, **CLOSE)


@scenario(cases=[(True,), (False,)], marks=["smoke"])
def rows_and_gradients_go_through_hccl_on_two_cards(use_dynamic):
    with emulated_card():
        init(use_dynamic=use_dynamic, backend="ascend")
        hccl_ops = npu.hccl_ops()
        with mock.patch.object(hccl_ops, "all_to_all_v", wraps=hccl_ops.all_to_all_v) as calls:
            tables, ids = [make_table("a", tier="ddr"), make_table("b", 3)], ids_placeholder()
            losses = [loss_of(sparse_lookup(table, ids, send_count=16)) for table in tables]
            step = OPTIMIZERS["ftrl"][0]().minimize(tf.add_n(losses))
            reads = [reader(table) for table in tables]
            # A `send_count` is for each owner here too.
            few = sparse_lookup(tables[0], ids, send_count=4, is_train=False)
            session = started_session(ascend.session_config())
    assert os.environ["ASCEND_DEVICE_ID"] == os.environ["RANK_ID"] == str(RANK)
    assert calls.call_count == 2
    for arguments, _ in calls.call_args_list:
        counts = tf.get_static_value(arguments[1])
        assert counts is None if use_dynamic else counts.tolist() == [16 * (5 + 4)] * RANKS
    batches = zipf_batches(6)
    with session:
        for batch in mine(batches):
            session.run(step, {ids: batch})
        for table, rows in zip(tables, session.run(reads)):
            assert_allclose(rows, trained(table, batches, "ftrl"), **CLOSE)
        expected = trained(tables[0], batches, "ftrl")[:8]
        assert_allclose(session.run(few, {ids: KEYS[:8]}), expected, **CLOSE)
        if not use_dynamic:
            with pytest.raises(tf.errors.InvalidArgumentError, match="Raise send_count"):
                session.run(step, {ids: np.arange(100)})
