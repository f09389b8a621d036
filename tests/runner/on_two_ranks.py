"""One rank of a job under `mx-rec run`. It checks what the stand-ins do between ranks."""

import gc
import time

import numpy as np
import pytest
from npu_bridge.npu_init import (
    FixedLossScaleManager,
    NPUEstimator,
    NPULossScaleOptimizer,
    NPURunConfig,
    hccl_ops,
    npu_tf_optimizer,
    util,
)

from mx_rec import emulator
from mx_rec.compat import tf
from mx_rec.core import create_table, sparse_lookup
from mx_rec.distributed import barrier, broadcast_variables
from mx_rec.graph import GraphModifierHook, OrphanLookupKeySlicerHook
from mx_rec.mode import is_emulated
from mx_rec.optimizers.gradient_descent import create_hash_optimizer
from mx_rec.util import get_rank_id
from mx_rec.util.initialize import init
from tests.runner import whole_step
from tests.runner.support import card_config, keys_one_by_one, logged_warnings, table_step

RANK = get_rank_id()


def collectives():
    own = tf.range(6) + 10 * RANK
    counts = np.array([[1, 2], [3, 0]])
    layout = [counts[RANK], [3, 0], counts[:, RANK], [4, 0]]
    built = [
        hccl_ops.allreduce(own, "sum", 2, 7, "hccl_world_group"),
        hccl_ops.allreduce(own, "max", fusion=2, fusion_id=8),
        hccl_ops.reduce(own, "sum", 1),
        hccl_ops.reduce_scatter(own, "min", 2),
        hccl_ops.all_to_all_v(own, *layout),
        hccl_ops.all_to_all_v_c(own, counts, RANK),
    ]
    sums = [10, 12, 14, 16, 18, 20]
    wanted = [
        sums,
        [10, 11, 12, 13, 14, 15],
        [[0, 1, 2, 3, 4, 5], sums][RANK],
        [[0, 1, 2], [3, 4, 5]][RANK],
        [[13, 14, 15, 0, 3], [0, 0, 0, 0, 0, 1]][RANK],
        [[0, 10, 11, 12], [1, 2]][RANK],
    ]
    with tf.Session() as session:
        assert [each.tolist() for each in session.run(built)] == wanted
        with pytest.raises(tf.errors.InvalidArgumentError, match="recv_count"):
            session.run(hccl_ops.all_to_all_v(own, [1, 1], [0, 1], [2, 2], [0, 2]))


def read_all(session, element):
    found = []
    with pytest.raises(tf.errors.OutOfRangeError):
        while True:
            found.append(session.run(element))
    return found


def inputs_end_together():
    length = tf.placeholder(tf.int64, [])
    dataset = tf.data.Dataset.range(length).map(lambda n: ({"n": n}, -n)).eos_map(None, 1, 1, 8)
    iterator = dataset.prefetch([1, 6][RANK]).make_initializable_iterator()
    element = iterator.get_next()[0]["n"]
    with tf.Session() as session:
        for lengths, wanted in [((3, 7), 3), ((20, 20), None), ((6, 0), 0), ((20, 9), 8)]:
            session.run(iterator.initializer, {length: lengths[RANK]})
            if wanted is None:  # A pass that the ranks leave at different places.
                assert session.run(element) == 0
            else:
                assert read_all(session, element) == list(range(wanted))
        session.run(iterator.initializer, {length: 20})
        session.run(element)


def estimator_trains_as_one():
    def model_fn(features, mode):
        _, sparse = table_step(features)
        weight = tf.get_variable("weight", initializer=1.0 + RANK)
        loss = weight * (1 + 2 * RANK) * tf.cast(features[0] >= 0, tf.float32)
        optimizer = npu_tf_optimizer(tf.train.GradientDescentOptimizer(0.25))
        train = tf.group(sparse, optimizer.minimize(loss, tf.train.get_global_step()))
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    class Late(tf.train.SessionRunHook):
        """Rank 1's clock says that a save is due, and rank 0's does not."""

        def after_run(self, run_context, run_values):
            real = time.time
            patch.setattr(time, "time", lambda: real() + 5000 * RANK)

    config = NPURunConfig(2, model_dir="run", save_checkpoints_secs=4000)
    estimator = NPUEstimator(model_fn, config=config)
    with pytest.MonkeyPatch.context() as patch:
        hooks = [GraphModifierHook(), Late()]
        estimator.train(lambda: keys_one_by_one(7 + 4 * RANK).eos_map(None, 0), hooks)
    barrier()
    assert estimator.get_variable_value("global_step") == 7
    assert estimator.get_variable_value("weight") == 1 - 7 * 0.25 * 2
    saved = tf.train.get_checkpoint_state("run").all_model_checkpoint_paths
    assert [path.rpartition("-")[2] for path in saved] == ["0", "7"]


def a_dense_step_is_wholly_on_the_card():
    def model_fn(features, mode):
        rows = tf.get_variable("rows", initializer=[1.0 + RANK] * 2)
        weight = tf.get_variable("weight", initializer=1.0 + RANK)
        loss = (weight * (1 + 2 * RANK) + tf.gather(rows, [RANK])[0]) * features
        averaging = npu_tf_optimizer(tf.train.GradientDescentOptimizer(0.25))
        optimizer = NPULossScaleOptimizer(averaging, FixedLossScaleManager(8), True)
        train = optimizer.minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    def ones():
        return tf.data.Dataset.from_tensors(1.0).repeat(6 + 3 * RANK).eos_map(None, 0)

    estimator = NPUEstimator(model_fn, "dense", NPURunConfig(4))
    with logged_warnings() as warnings:
        estimator.train(ones)
    barrier()
    assert estimator.get_variable_value("weight") == 1 - 6 * 0.25 * 2
    assert estimator.get_variable_value("rows").tolist() == [1 - 6 * 0.25 / 2] * 2
    assert not warnings


def collectives_and_their_gradients_are_one_launch():
    weight = tf.Variable([1.0 + RANK])
    start = broadcast_variables()
    gathered = hccl_ops.allgather(hccl_ops.allreduce(weight * weight, "sum") + RANK, 2)
    (gradient,) = tf.gradients(tf.reduce_sum(gathered), weight)
    counts = tf.ones([2, 2], tf.int64)
    own = tf.concat([gradient, gradient * (1 + RANK)], 0)
    swapped = hccl_ops.all_to_all_v(own, [1, 1], [0, 1], [1, 1], [0, 1])
    back = hccl_ops.all_to_all_v_c(swapped, counts, RANK)
    step = weight.assign_add(back[:1] / 8).op
    with tf.Session(config=card_config(3)) as session:
        session.run(weight.initializer)
        session.run(start)
        loop = util.set_iteration_per_loop(session, step, 3)
        with emulator.recording() as runs:
            assert session.run([loop, swapped])[1].tolist() == [32, 32 * (1 + RANK)]
        assert (runs[-1].launches, runs[-1].iterations, runs[-1].host_ops) == (1, 3, {})
        assert session.run(weight).tolist() == [8]


def keys_from_no_input_join_the_staged_exchange():
    iterator = keys_one_by_one(3).map(lambda keys: keys + RANK).make_initializable_iterator()
    table = create_table(tf.int64, 1, "t", tf.ones_initializer(), device_vocabulary_size=64)
    fixed = sparse_lookup(table, tf.constant([2, 9], tf.int64))
    loss = tf.reduce_sum(fixed) + tf.reduce_sum(sparse_lookup(table, iterator.get_next()))
    train = create_hash_optimizer(0.25).minimize(loss, var_list=[table.variable])
    OrphanLookupKeySlicerHook().begin()
    with tf.train.MonitoredTrainingSession(hooks=[GraphModifierHook()], config=card_config(1)) as s:
        seen = [s.run([fixed, train])[0][:, 0].tolist() for _ in range(3)]
        barrier()
    assert seen == [[1, 1], [0.5, 0.5], [-0.25, 0]]


if __name__ == "__main__":
    gc.freeze()  # As in conftest.py.
    tf.logging.set_verbosity(tf.logging.ERROR)
    init(peer_timeout_seconds=120)
    checks = [collectives, inputs_end_together]
    if hasattr(tf, "estimator"):
        checks += [a_dense_step_is_wholly_on_the_card if is_emulated() else estimator_trains_as_one]
    if is_emulated() and hasattr(tf, "estimator"):
        checks.append(whole_step.an_estimator_with_a_table_scales_evicts_and_resumes_in_whole_steps)
    if is_emulated():
        checks += [
            collectives_and_their_gradients_are_one_launch,
            keys_from_no_input_join_the_staged_exchange,
        ]
    for check in checks:
        with tf.Graph().as_default():
            check()
        barrier()
    print(f"rank {RANK} passed", flush=True)
