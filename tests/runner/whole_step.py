"""Checks for `mx-rec run --emulate`. The Estimator's is for any number of ranks."""

import numpy as np
import pytest

from mx_rec import emulator
from mx_rec.backends import ascend
from mx_rec.compat import tf
from mx_rec.constants import ASCEND_TIMESTAMP
from mx_rec.core import EvictHook, create_table, sparse_lookup
from mx_rec.distributed import barrier
from mx_rec.graph import GraphModifierHook, modify_graph_and_start_emb_cache
from mx_rec.optimizers.gradient_descent import create_hash_optimizer
from mx_rec.util import get_rank_size
from tests.runner.support import keys_one_by_one, logged_warnings

OVERFLOWING = 5


def an_estimator_with_a_table_scales_evicts_and_resumes_in_whole_steps():
    from npu_bridge import npu_init as npu

    def model_fn(features, mode):
        sizes = {"device_vocabulary_size": 4, "host_vocabulary_size": 64}
        table = create_table(tf.int64, 1, "t", tf.ones_initializer(), **sizes)
        weight = tf.get_variable("weight", initializer=1.0)
        if mode == tf.estimator.ModeKeys.PREDICT:
            rows = sparse_lookup(table, features, is_train=False)
            return tf.estimator.EstimatorSpec(mode, {"row": rows[:, 0], "weight": weight[None]})
        tf.add_to_collection(ASCEND_TIMESTAMP, 1000 + features[0])
        rule = {"eviction_threshold": 4}
        rows = sparse_lookup(table, tf.add(features, [0, 1]), access_and_evict_config=rule)
        loss = tf.reduce_sum(rows) + weight
        scaled = loss * tf.where(tf.equal(features[0], OVERFLOWING), np.inf, 1.0)
        dense = npu.npu_tf_optimizer(tf.train.GradientDescentOptimizer(0.25))
        updates = [
            npu.NPULossScaleOptimizer(optimizer, npu.FixedLossScaleManager(8), True).minimize(
                scaled, var_list=[variable]
            )
            for optimizer, variable in [
                (dense, weight),
                (create_hash_optimizer(0.25), table.variable),
            ]
        ]
        train = tf.group(*updates, tf.train.get_global_step().assign_add(1))
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    def train(first, last):
        hooks = [GraphModifierHook(), EvictHook(True, evict_step_interval=8)]
        estimator.train(lambda: keys_one_by_one(99).skip(first), hooks, max_steps=last)
        barrier()

    estimator = npu.NPUEstimator(model_fn, "whole", npu.NPURunConfig(iterations_per_loop=4))
    with logged_warnings() as warnings, emulator.recording() as runs:
        train(0, 8)
        train(8, 12)
    steps = [run for run in runs if run.iterations > 1]
    assert [(run.launches, run.iterations, run.host_ops) for run in steps] == [(1, 4, {})] * 3
    found = list(estimator.predict(lambda: keys_one_by_one(13), hooks=[GraphModifierHook()]))
    rows = np.ones(13)
    for step in set(range(12)) - {OVERFLOWING}:
        rows[step : step + 2] -= 0.25 * get_rank_size()
    rows[:4] = 0  # Evicted after step 8.
    assert [each["row"] for each in found] == rows.tolist()
    assert found[0]["weight"] == 1 - 11 * 0.25 and not warnings


def a_run_raises_the_error_of_the_host():
    table = create_table(tf.int64, 1, "full", tf.ones_initializer(), device_vocabulary_size=2)
    inputs = [tf.data.make_initializable_iterator(keys_one_by_one(3)) for _ in range(2)]
    train = create_hash_optimizer(0.25).minimize(sparse_lookup(table, inputs[0].get_next()))
    rows = sparse_lookup(table, inputs[1].get_next(), is_train=False)
    modify_graph_and_start_emb_cache()
    with tf.Session(config=ascend.session_config()) as session:
        session.run([each.initializer for each in inputs])
        with pytest.raises(tf.errors.FailedPreconditionError, match="Initialize or restore it"):
            session.run(rows)
        session.run(tf.global_variables_initializer())
        for _ in range(2):
            session.run(train)
        with pytest.raises(tf.errors.ResourceExhaustedError, match="Table 'full' is full"):
            session.run(train)
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run(train)
        assert [session.run(rows).item() for _ in range(2)] == [0.75, 0]
