"""Checkpoints. The job of 2 ranks runs first, and leaves its files for the others."""

import threading
import time
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec import distributed
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.distributed.shards import ShardDirectory
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.native import engine
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.saver.editing import edit_checkpoint
from mx_rec.saver.exporting import export_tables
from mx_rec.saver.importing import LAYOUTS
from mx_rec.util.initialize import init
from tests.distributed.scenarios import RANK, from_list, mine, scenario
from tests.distributed.scenarios.tables import CLOSE, KEYS, trained
from tests.support.models import TIERS, Model, loss_of, make_table, started_session, zipf_batches
from tests.support.reference import OPTIMIZERS, each_optimizer_with

BATCHES = zipf_batches(16)


def every_kind():
    """Models with every optimizer and tier, and one with replicas, by what `trained` takes."""
    kinds = [(optimizer, tier, False) for optimizer, tier in each_optimizer_with(TIERS)]
    ids, models = tf.placeholder(tf.int64, None), []
    for optimizer, tier, is_dp in [*kinds, ("adam", "ddr", True)]:
        table = make_table(f"{optimizer}_{tier}_{is_dp}", tier=tier, is_dp=is_dp)
        loss = loss_of(sparse_lookup(table, ids))
        step = OPTIMIZERS[optimizer][0]().minimize(loss, var_list=[table.variable])
        models.append((table, optimizer, step))
    return ids, models


def assert_saved(prefix, table, batches, optimizer="adagrad"):
    saved = open_checkpoint(prefix).table(table.table_name)
    assert saved.size == np.unique(batches).size
    rows = saved.index().lookup(KEYS)[0].rows
    assert_allclose(rows, trained(table, batches, optimizer), **CLOSE, err_msg=str(table))


@scenario(marks=["smoke", "gpu_path"])
def rank_0_alone_saves():
    ids, models = every_kind()
    saver = tf.train.Saver()
    with started_session() as session:
        for batch in mine(BATCHES[:8]):
            session.run([step for _, _, step in models], {ids: batch})
        if RANK == 0:
            prefix = saver.save(session, "on_two/model", write_meta_graph=False)
            for table, optimizer, _ in models:
                assert_saved(prefix, table, BATCHES[:8], optimizer)


@scenario(ranks=(3,))
def resume_what_two_ranks_saved(source="on_two/model"):
    ids, models = every_kind()
    saver = tf.train.Saver()
    with started_session() as session:
        saver.restore(session, source)
        for batch in mine(BATCHES[8:]):
            session.run([step for _, _, step in models], {ids: batch})
        if RANK == 0:
            prefix = saver.save(session, "resumed/model", write_meta_graph=False)
            for table, optimizer, _ in models:
                assert_saved(prefix, table, BATCHES, optimizer)


@scenario(ranks=(3,), cases=[("same", 0), ("same", 3), ("own", 0), ("own", 3)])
def every_rank_saves(path, increments):
    init(incremental_saves=increments)
    model, _ = Model(make_table(tier="ddr")), tf.Variable(1.0)
    saver = tf.train.Saver(sharded=True, max_to_keep=2)
    name = f"{path}{increments}/{RANK if path == 'own' else 'all'}/model"
    with started_session() as session:
        for step, batch in enumerate(mine(BATCHES[:5])):
            model.train(session, [batch])
            prefix = saver.save(session, name, step, write_meta_graph=False)
        distributed.barrier()
        assert_saved(prefix, model.table, BATCHES[:5])
        assert_saved(f"{name}-3", model.table, BATCHES[:4])
        session.run(tf.global_variables_initializer())
        saver.restore(session, prefix)
        assert_allclose(model.read(session), trained(model.table, BATCHES[:5]), **CLOSE)


@scenario(cases=[("restore",), ("initializer",)])
def a_table_is_not_replaced_in_the_middle_of_an_answer(how):
    """Rank 0 has no barrier. It replaces its table just as it begins to read rows for rank 1."""
    model, saver = Model(make_table(tier="ddr")), tf.train.Saver()
    initializer, is_asked = tf.global_variables_initializer(), threading.Event()

    def slow_read(*arguments, read=engine.read_rows):
        is_asked.set()
        time.sleep(0.3)
        return read(*arguments)

    def replace():
        saver.restore(session, empty) if how == "restore" else session.run(initializer)

    with started_session() as session:
        empty = saver.save(session, f"replaced/{how}", write_meta_graph=False)
        model.train(session, mine(BATCHES[:4]))
        if RANK == 0:
            with mock.patch.object(engine, "read_rows", slow_read):
                distributed.barrier()
                assert is_asked.wait(60)
                replace()
            distributed.barrier()
        else:
            distributed.barrier()
            rows = model.read(session)
            distributed.barrier()
            with pytest.raises(tf.errors.OpError, match=r"restored table 'items' again.*barrier"):
                model.read(session)
            replace()
        distributed.barrier()
        assert not model.read(session).any()
        if RANK == 1:
            assert_allclose(rows, trained(model.table, BATCHES[:4]), **CLOSE)


@scenario(cases=[("read",), ("save",)])
def a_request_that_waits_for_a_step_notices_a_replacement(request):
    """Rank 0 has no barrier. It empties its table while rank 1's request waits for its step."""
    model, saver = Model(make_table(tier="ddr")), tf.train.Saver()
    initializer, is_waiting = tf.global_variables_initializer(), threading.Event()
    is_behind = mock.patch.object(
        ShardDirectory, "_is_behind", side_effect=lambda _: is_waiting.set() or not is_emptied
    )
    is_emptied = False
    with started_session() as session:
        model.train(session, mine(BATCHES[:4]))
        if RANK == 0:
            with is_behind:
                distributed.barrier()
                assert is_waiting.wait(60)
                session.run(initializer)
                is_emptied = True
                distributed.barrier()
        else:
            distributed.barrier()
            with pytest.raises(tf.errors.OpError, match=r"restored table 'items' again.*barrier"):
                model.read(session) if request == "read" else saver.save(session, "waited/model")
            distributed.barrier()
            assert tf.train.latest_checkpoint("waited") is None


@scenario(cases=[(False,), (True,)], marks=["gpu_path"])
def ranks_that_save_one_step_write_its_shards_once(is_dp):
    model, saver = Model(make_table(tier="ddr", is_dp=is_dp)), tf.train.Saver()
    counted = mock.patch.object(engine, "write_shard", wraps=engine.write_shard)
    with started_session() as session, counted as write_shard:
        for step, batch in enumerate(mine(BATCHES[:2]), 1):
            model.train(session, [batch])
            prefix = saver.save(session, f"once/{is_dp}", write_meta_graph=False)
            distributed.barrier()
            assert write_shard.call_count == step
        assert_saved(prefix, model.table, BATCHES[:2])


@scenario()
def changes_come_from_the_increments_of_every_rank():
    init(incremental_saves=3)
    model, saver = Model(make_table(tier="ddr")), tf.train.Saver()

    def saved(name):
        prefix = saver.save(session, f"changing/{name}", write_meta_graph=False)
        distributed.barrier()
        return open_checkpoint(prefix)

    with started_session() as session:
        model.train(session, mine(BATCHES[:8]))
        first = saved("first")
        saver.restore(session, first.prefix)
        assert saved("same").table("items").rows_id == first.table("items").rows_id
        model.train(session, mine(BATCHES[8:9]))
        last = saved("last")
    assert last.table("items").rows_id != first.table("items").rows_id
    export_tables(last, f"changes-{RANK}", LAYOUTS["numpy"], since=first)
    keys, rows = (np.load(f"changes-{RANK}/items/{name}.npy") for name in ("keys", "rows"))
    assert last.table("items").increments == 2 and sorted(keys) == np.unique(BATCHES[8]).tolist()
    assert (rows == last.table("items").index().lookup(keys)[0].rows).all()


@scenario()
def resume_from_an_edit_of_increments():
    init(incremental_saves=3)
    model, new = Model(make_table(tier="ddr")), np.arange(280, 300)
    saver = tf.train.Saver()
    with started_session() as session:
        for step, batches in enumerate([BATCHES[:6], BATCHES[6:7]]):
            model.train(session, mine(batches))
            prefix = saver.save(session, "edited/model", step, write_meta_graph=False)
        expected = model.read(session)
        expected[:10], expected[new] = 0, new[:, None]
        distributed.barrier()
        if RANK == 0:
            rows = {"items": (new, expected[new])}
            edit_checkpoint(prefix, remove={"items": range(10)}, assign=rows, all_checkpoints=True)
        distributed.barrier()
        saver.restore(session, prefix)
        assert_array_equal(model.read(session), expected)
        distributed.barrier()


def model_fn(features, mode):
    is_train = mode == tf.estimator.ModeKeys.TRAIN
    table = make_table(tier="ddr")
    rows = sparse_lookup(table, features["ids"], is_train=is_train)
    shift = tf.get_variable("shift", initializer=float(RANK))
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"rows": rows + shift})
    loss = loss_of(rows + tf.stop_gradient(shift))
    step = None
    if is_train:
        step = OPTIMIZERS["adagrad"][0]().minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


def input_of(batches):
    return lambda: from_list(batches).map(lambda ids: {"ids": ids})


def serving_input():
    features = {"ids": tf.placeholder(tf.int64, [None])}
    return tf.estimator.export.ServingInputReceiver(features, features)


@scenario(marks=["releases"])
def estimator_trains_twice_and_rank_0_exports():
    config = distributed.run_config(model_dir="estimator", save_checkpoints_secs=0.001)
    estimator = tf.estimator.Estimator(model_fn, config=config)
    hooks = [GraphModifierHook(), distributed.BroadcastHook()]
    estimator.train(input_of(mine(BATCHES[: 4 + RANK])), hooks)
    estimator.train(input_of(mine(BATCHES[4:])), hooks, steps=3)
    result = estimator.evaluate(input_of(BATCHES[RANK : RANK + 1]), name=str(RANK))
    expected = trained(make_table(), BATCHES[:7])[BATCHES[RANK]]
    assert result["global_step"] == 7
    assert_allclose(result["loss"], np.sum((expected - 1) ** 2) / 2, rtol=1e-4)
    if RANK == 0:
        estimator.export_saved_model("exported_in_job", serving_input)
