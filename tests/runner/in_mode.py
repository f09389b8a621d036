"""Tests that need Rec SDK mode. `test_mode.py` runs them, in one process under `mx-rec run`."""

import argparse
import importlib

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.graph.modifier import GraphModifierHook, modify_graph_and_start_emb_cache
from mx_rec.optimizers.gradient_descent import create_hash_optimizer
from mx_rec.util.ops import import_host_pipeline_ops
from tests.runner.support import card_config, keys_one_by_one, logged_warnings, table_step

npu = importlib.import_module("npu_bridge.npu_init")


@pytest.mark.parametrize("root", ["npu_bridge", "npu_device.compat.v1"])
def test_the_plugins_modules_import_by_every_path(root):
    names = {}
    exec(f"from {root}.npu_init import *", names)
    wanted = (
        "NPURunConfig NPUEstimator npu_hooks_append DumpConfig hccl_ops npu_plugin util npu_ops os"
    )
    assert set(wanted.split()) | {"RewriterConfig", "config_pb2", "get_rank_size"} <= set(names)
    assert names["tf"].ConfigProto is tf.ConfigProto
    exec(
        f"import {root}.estimator.npu.util as by_path\nfrom {root}.hccl import hccl_ops as ops",
        names,
    )
    assert names["by_path"] is names["util"] and names["ops"] is names["hccl_ops"]
    assert importlib.import_module(root).estimator.npu.npu_config.NPURunConfig is npu.NPURunConfig
    with pytest.raises(ImportError):
        importlib.import_module(f"{root}.tbe")


def test_what_has_no_stand_in_says_so():
    import npu_device
    from hccl.manage.api import get_rank_size

    assert get_rank_size() == 1
    with pytest.raises(NotImplementedError, match="enable_v1"):
        npu_device.open()
    with pytest.raises(NotImplementedError, match="npu_rnn needs Huawei's plug-in"):
        npu.npu_rnn.npu_dynamic_rnn()


def test_tables_stay_on_the_host():
    assert table_step(keys_one_by_one(1))[0].backend.name != "ascend"


@pytest.mark.parametrize("channel, caps, wanted", [(0, (3, 2), 3), (1, (3, 2), 2), (0, (), 9)])
def test_eos_map_ends_a_channel_at_its_count(channel, caps, wanted):
    dataset = tf.data.Dataset.range(9).eos_map(import_host_pipeline_ops(), channel, *caps)
    everything = tf.data.make_one_shot_iterator(dataset.batch(9)).get_next()
    assert tf.Session().run(everything).tolist() == list(range(wanted))
    with pytest.raises(ValueError, match="channel_id"):
        dataset.eos_map(None, 2)


def test_a_run_of_the_loop_op_makes_ten_steps_until_the_input_ends():
    iterator = tf.data.make_initializable_iterator(keys_one_by_one(25))
    key = iterator.get_next()
    table, train = table_step(key)
    fed, calls = tf.placeholder(tf.int64, []), []
    total = tf.Variable(
        0, trainable=False, collections=[tf.GraphKeys.LOCAL_VARIABLES], dtype=tf.int64
    )
    added = total.assign_add(fed)
    on_host = tf.py_func(lambda: calls.append(1) or True, [], tf.bool)
    with logged_warnings() as warnings, tf.Session(config=card_config(10)) as session:
        loop = npu.util.set_iteration_per_loop(session, train, 10)
        modify_graph_and_start_emb_cache()
        session.run([tf.global_variables_initializer(), total.initializer, iterator.initializer])
        assert session.run("npu_runconfig/iterations_per_loop/Read/ReadVariableOp:0") == 9
        got = session.run({"op": loop, "key": key, "sum": added, "host": on_host}, {fed: 3})
        assert (got["key"].tolist(), got["sum"], calls, table.size()) == ([9], 30, [1], 10)
        assert session.run(added, {fed: 1}) == 31
        session.make_callable(loop)()
        assert table.size() == 20
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run("IterationOp")
        assert table.size() == 25
    assert warnings == []


def test_hooks_act_once_in_a_run_of_several_steps():
    class Counting(tf.train.SessionRunHook):
        def __init__(self):
            self.seen = []

        def after_run(self, run_context, run_values):
            self.seen.append(run_context.session.run(step))

    step, looping, hook = (
        tf.train.get_or_create_global_step(),
        npu.util.IterationPerLoop(),
        Counting(),
    )
    loop = looping.create_iteration_per_loop_var(step.assign_add(1).op)
    with tf.train.MonitoredTrainingSession(hooks=[hook], config=card_config(4)) as session:
        looping.load_iteration_per_loop_var(session, 4)
        session.run(loop)
        session.run(loop)
    assert hook.seen == [4, 8]


def test_a_count_that_is_not_honoured_is_warned_of_once():
    table, train = table_step(keys_one_by_one(20))
    hooks = [GraphModifierHook()]
    with logged_warnings() as warnings:
        with tf.train.MonitoredTrainingSession(hooks=hooks, config=card_config(10)) as session:
            session.run(train)
            session.run(train)
            assert table.size() == 2
    assert len(warnings) == 1 and "one step, though iterations_per_loop is 10" in warnings[0]


def test_a_loop_that_a_card_would_not_make_is_made_and_warned_of():
    count = tf.Variable(0)
    with logged_warnings() as warnings, tf.Session() as session:
        session.run(count.initializer)
        session.run(npu.util.set_iteration_per_loop(session, count.assign_add(1).op, 3))
        assert session.run(count) == 3
    assert len(warnings) == 1 and "A card would not" in warnings[0]


@pytest.mark.estimator
def test_npu_estimator_loops_saves_and_predicts():
    def model_fn(features, mode, params):
        table = create_table(tf.int64, 2, "t", tf.ones_initializer(), device_vocabulary_size=64)
        rows = sparse_lookup(table, features, is_train=mode == "train")
        if mode != "train":
            return npu.NPUEstimatorSpec(mode, {"row": rows})
        loss = tf.reduce_sum(npu.npu_ops.dropout(rows, keep_prob=1.0))
        step = tf.train.get_global_step()
        train = create_hash_optimizer(params.rate).minimize(loss, step, [table.variable])
        note = lambda keys: tf.py_func(lambda k: seen.append(k[0]), [keys], [])  # noqa: E731
        return npu.NPUEstimatorSpec(mode, loss=loss, train_op=train, host_call=(note, [features]))

    seen = []
    config = npu.NPURunConfig(
        iterations_per_loop=5,
        model_dir="run",
        save_checkpoints_steps=10,
        precision_mode="allow_mix_precision",
        HCCL_algorithm="level0:fullmesh",
        dump_config=npu.DumpConfig(enable_dump=False),
    )
    estimator = npu.NPUEstimator(model_fn, config=config, params=argparse.Namespace(rate=0.25))
    hooks = npu.npu_hooks_append([GraphModifierHook()])
    estimator.train(lambda: keys_one_by_one(40), hooks, max_steps=20)
    saved = tf.train.get_checkpoint_state("run").all_model_checkpoint_paths
    assert [path.rpartition("-")[2] for path in saved] == ["0", "10", "20"]
    assert seen == list(range(20))
    rows = [found["row"][0] for found in estimator.predict(lambda: keys_one_by_one(21))]
    assert rows == [0.75] * 20 + [0]
    with pytest.raises(TypeError, match="precison_mode"):
        npu.NPURunConfig(precison_mode="force_fp16")


@pytest.mark.skipif(hasattr(tf, "estimator"), reason="this TensorFlow has tf.estimator")
def test_without_estimator_its_classes_say_what_is_missing():
    for name in ("NPURunConfig", "NPUEstimator", "NPUEstimatorSpec"):
        with pytest.raises(ImportError, match=f"{name} needs tf.estimator"):
            getattr(npu, name)()


def test_a_scaled_loss_gives_the_same_update_and_an_overflow_skips_it(config=None):
    table = create_table(tf.int64, 2, "t", tf.ones_initializer(), device_vocabulary_size=8)
    keys, factor, weight = (
        tf.constant([3], tf.int64),
        tf.placeholder(tf.float32, []),
        tf.Variable(1.0),
    )
    loss = (tf.reduce_sum(sparse_lookup(table, keys)) + weight) * factor
    manager = npu.ExponentialUpdateLossScaleManager(1024, 2, 1, decr_ratio=0.25)
    sparse = npu.NPULossScaleOptimizer(create_hash_optimizer(0.25), npu.FixedLossScaleManager(64))
    dense = npu.NPUOptimizer(tf.train.MomentumOptimizer(0.25, 0), manager, is_loss_scale=True)
    train = [
        dense.minimize(loss, var_list=[weight]),
        sparse.minimize(loss, var_list=[table.variable]),
    ]
    state = [sparse_lookup(table, keys, is_train=False)[0, 0], weight, manager.get_loss_scale()]
    modify_graph_and_start_emb_cache()
    with tf.Session(config=config) as session:
        session.run(tf.global_variables_initializer())
        seen = []
        for value in (1, np.inf, 1, 1):
            session.run(train, {factor: value})
            seen.append(session.run(state))
    assert seen == [[0.75, 0.75, 1024], [0.75, 0.75, 256], [0.5, 0.5, 256], [0.25, 0.25, 512]]


def test_enable_v1_turns_eager_execution_off():
    import npu_device

    npu_device.compat.enable_v1()
    assert not tf.control_flow_v2_enabled() and not tf.resource_variables_enabled()
