"""The plug-in's ops and settings in a program that `mx-rec run` has not started."""

import numpy as np
import pytest

from mx_rec import mode
from mx_rec.compat import tf
from mx_rec.core.asc.helper import FeatureSpec, get_asc_insert_func
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.graph.modifier import GraphModifierHook, modify_graph_and_start_emb_cache
from mx_rec.util.initialize import ConfigInitializer
from rec_sdk_common.util.tf_adapter import hccl_ops, npu_ops
from tests.runner.support import card_config, keys_one_by_one, logged_warnings, table_step

pytestmark = pytest.mark.skipif(mode.is_rec_sdk() or mode.is_emulated(), reason="a mode is on")


def test_nothing_is_patched_or_stood_in_for():
    assert not hasattr(tf.data.Dataset, "eos_map")
    assert not hasattr(tf.Session.run, "__wrapped__")
    with pytest.raises(ImportError):
        import npu_bridge  # noqa: F401


@pytest.mark.parametrize("given", [float, tf.constant])
def test_dropout_keeps_that_share_and_the_mean(given):
    kept = tf.Session().run(npu_ops.dropout(tf.ones([4000]), given(0.25), seed=1))
    assert np.unique(kept).tolist() == [0, 4] and kept.mean() == pytest.approx(1, abs=0.1)
    with pytest.raises(ValueError, match="keep_prob"):
        npu_ops.dropout(tf.ones([1]), 0)


def test_collectives_take_the_plugins_arguments_on_one_rank():
    own = tf.range(4)
    built = [
        hccl_ops.allreduce(own, "sum", 2, 5, "hccl_world_group"),
        hccl_ops.all_to_all_v(own, [2], [1], [2], [1]),
        hccl_ops.all_to_all_v_c(own, [[3]], 0),
    ]
    assert [x.tolist() for x in tf.Session().run(built)] == [[0, 1, 2, 3], [0, 1, 2], [0, 1, 2]]
    with pytest.raises(ValueError, match="fusion must be"):
        hccl_ops.allreduce(own, "sum", fusion=3)


def test_a_mode_has_its_channel_once_its_insert_function_is_mapped():
    channel_of = ConfigInitializer.get_instance().train_params_config.get_training_mode_channel_id
    insert = get_asc_insert_func([FeatureSpec("k", "t")], is_training=False)
    assert channel_of(False) is None
    keys_one_by_one(2).map(lambda keys: {"k": keys}).map(insert)
    assert (channel_of(True), channel_of(False)) == (None, 1)


@pytest.mark.parametrize("iterations", [1, 10])
@pytest.mark.parametrize("start", [None, modify_graph_and_start_emb_cache, start_asc_pipeline])
def test_iterations_that_will_not_be_made_are_warned_of(start, iterations):
    table_step(keys_one_by_one(20))
    with logged_warnings() as warnings:
        if start is None:
            hooks = [GraphModifierHook()]
            tf.train.MonitoredTrainingSession(hooks=hooks, config=card_config(iterations)).close()
        else:
            with tf.Session(config=card_config(iterations)):
                start()
    assert sum("iterations_per_loop=10" in text for text in warnings) == (iterations > 1)


def test_a_session_made_after_the_rewrite_is_seen_when_the_initializer_is_asked_for():
    table_step(keys_one_by_one(20))
    modify_graph_and_start_emb_cache()
    with logged_warnings() as warnings, tf.Session(config=card_config(10)):
        for _ in range(2):
            ConfigInitializer.get_instance().train_params_config.get_initializer(True)
    assert len(warnings) == 1 and "iterations_per_loop=10" in warnings[0]
