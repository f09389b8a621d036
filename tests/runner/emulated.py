"""A program for `mx-rec run --emulate`, which imports mx_rec before TensorFlow."""

import gc
import os

import numpy as np
import pytest

from tests.runner import whole_step
from tests.runner.support import card_config, keys_one_by_one, logged_warnings, table_step, tf


def main():
    from npu_bridge import npu_init as npu

    from mx_rec import emulator, mode
    from mx_rec.backends.ascend import session_config
    from mx_rec.core.asc.manager import start_asc_pipeline
    from tests.runner import in_mode

    assert hasattr(tf.data.Dataset, "eos_map") == mode.is_rec_sdk()
    if hasattr(tf, "estimator"):
        os.environ.pop("JOB_ID", None)
        with pytest.raises(ValueError, match="JOB_ID"):
            npu.NPUEstimator(lambda features: None, "run", npu.NPURunConfig())
        os.environ["JOB_ID"] = "1"
        config = npu.NPUEstimator(lambda features: None, "run", npu.NPURunConfig()).config
        (entry,) = config.session_config.graph_options.rewrite_options.custom_optimizers
        assert (
            entry.parameter_map["enable_data_pre_proc"].b and config.save_checkpoints_steps == 100
        )
        assert not entry.parameter_map["mix_compile_mode"].b

    table, train = table_step(keys_one_by_one(2))
    fed = tf.placeholder(tf.float32, [2])
    total = npu.hccl_ops.allreduce(npu.npu_ops.dropout(fed * fed, 1.0), "sum")
    start_asc_pipeline()
    with tf.Session(config=session_config()) as session, emulator.recording() as runs:
        session.run(tf.global_variables_initializer())
        assert session.run([train, total], {fed: [2, 3]})[1].tolist() == [4, 9]
        assert table.backend.name == "ascend" and runs[-1].launches > 0
    if mode.is_rec_sdk():
        with tf.Graph().as_default():
            in_mode.test_a_scaled_loss_gives_the_same_update_and_an_overflow_skips_it(
                session_config()
            )
        with pytest.raises(ValueError, match="mix_compile_mode"):
            tf.Session(config=npu.npu_config_proto()).run(train)


def a_dense_step_is_repeated():
    from npu_bridge.npu_init import util

    iterator = tf.data.make_initializable_iterator(tf.data.Dataset.range(25))
    total, number = tf.Variable(0, dtype=tf.int64), iterator.get_next()
    with logged_warnings() as warnings, tf.Session(config=card_config(10)) as session:
        loop = util.set_iteration_per_loop(session, total.assign_add(number).op, 10)
        session.run(total.initializer)
        session.run(iterator.initializer)
        assert [session.run([loop, number])[1] for _ in range(2)] == [9, 19]
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run(loop)
        assert session.run(total) == sum(range(25)) and not warnings
        with pytest.raises(tf.errors.InvalidArgumentError, match="when using OneShotIterator"):
            session.run(tf.data.make_one_shot_iterator(keys_one_by_one(1)).get_next())


def a_host_op_in_a_repeated_step_is_warned_of():
    from npu_bridge.npu_init import util

    total = tf.Variable(0.0)
    step = total.assign_add(tf.py_func(lambda: np.float32(1), [], tf.float32))
    with logged_warnings() as warnings, tf.Session(config=card_config(3)) as session:
        session.run(total.initializer)
        session.run(util.set_iteration_per_loop(session, step.op, 3))
    assert len(warnings) == 1 and "on the host, such as 'PyFunc'" in warnings[0]


def a_collective_on_the_host_fails_on_one_rank_too():
    from npu_bridge.npu_init import hccl_ops, npu_config_proto, npu_scope

    fed = tf.placeholder(tf.float32, [2])
    on_card = hccl_ops.all_to_all_v(fed, [1], [1], [1], [0])
    with npu_scope.without_npu_compile_scope():
        on_host = hccl_ops.all_to_all_v(fed, [1], [1], [1], [0])
    with tf.Session(config=npu_config_proto()) as session:
        assert session.run(on_card, {fed: [2, 3]}).tolist() == [3]
        with pytest.raises(
            tf.errors.InvalidArgumentError, match=r"all_to_all_v.* only on the card"
        ):
            session.run(on_host, {fed: [2, 3]})


def a_dense_estimator_runs_with_the_default_settings():
    from npu_bridge.npu_init import NPUEstimator, NPURunConfig

    def model_fn(features, mode):
        weight = tf.get_variable("weight", initializer=0.0)
        result = weight * tf.cast(features, tf.float32)
        loss = tf.reduce_sum(result)
        train = tf.train.GradientDescentOptimizer(1).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, result, loss, train)

    estimator = NPUEstimator(model_fn, "dense", NPURunConfig(iterations_per_loop=10))
    with logged_warnings() as warnings:
        estimator.train(lambda: keys_one_by_one(99), max_steps=20)
        assert list(estimator.predict(lambda: keys_one_by_one(2))) == [0, -sum(range(20))]
    assert not warnings


if __name__ == "__main__":
    gc.freeze()  # As in conftest.py.
    checks = [
        main,
        whole_step.a_run_raises_the_error_of_the_host,
        a_dense_step_is_repeated,
        a_host_op_in_a_repeated_step_is_warned_of,
        a_collective_on_the_host_fails_on_one_rank_too,
        *[a_dense_estimator_runs_with_the_default_settings] * hasattr(tf, "estimator"),
    ]
    if hasattr(tf, "estimator") and hasattr(tf.data.Dataset, "eos_map"):
        checks.append(whole_step.an_estimator_with_a_table_scales_evicts_and_resumes_in_whole_steps)
    for check in checks:
        with tf.Graph().as_default():
            check()
