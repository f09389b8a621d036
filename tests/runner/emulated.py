"""A program for `mx-rec run --emulate`, which imports mx_rec before TensorFlow."""

import os

import pytest

from tests.runner.support import keys_one_by_one, table_step, tf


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


if __name__ == "__main__":
    with tf.Graph().as_default():
        main()
