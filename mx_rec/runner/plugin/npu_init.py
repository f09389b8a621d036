"""`npu_init`. Programs star-import it, and count on the modules that it imports too."""

# ruff: noqa: F401
from __future__ import annotations

import os
from typing import Any

import tensorflow

from mx_rec.backends import stock_npu_ops as npu_ops
from mx_rec.compat import plugin as _plugin
from mx_rec.compat import tf as _tf
from mx_rec.compat.internals import (
    RewriterConfig,
    config_pb2,
    rewriter_config_pb2,
    session,
    session_run_hook,
)
from mx_rec.runner.plugin import hccl_ops, npu_plugin, npu_scope, util
from mx_rec.runner.plugin.absent import NeedsCard as _NeedsCard
from mx_rec.runner.plugin.hccl_api import (
    create_group,
    destroy_group,
    get_group_rank_from_world_rank,
    get_local_rank_id,
    get_local_rank_size,
    get_rank_id,
    get_rank_size,
    get_world_rank_from_group_rank,
    set_split_strategy_by_idx,
    set_split_strategy_by_size,
)
from mx_rec.runner.plugin.npu_config import (
    DumpConfig,
    DynamicInputConfig,
    MemoryConfig,
    NPURunConfig,
    ProfilingConfig,
)
from mx_rec.runner.plugin.npu_estimator import NPUEstimator, NPUEstimatorSpec
from mx_rec.runner.plugin.npu_hook import (
    NPUBroadcastGlobalVariablesHook,
    NPUCheckpointSaverHook,
    NPUOutputTensorHook,
    SetIterationsVarHook,
)
from mx_rec.runner.plugin.npu_loss_scale_manager import (
    ExponentialUpdateLossScaleManager,
    FixedLossScaleManager,
)
from mx_rec.runner.plugin.npu_optimizer import (
    NPUDistributedOptimizer,
    NPULossScaleOptimizer,
    NPUOptimizer,
    npu_allreduce,
    npu_distributed_optimizer_wrapper,
)
from mx_rec.runner.plugin.npu_unary_ops import npu_unary_ops

# A star import replaces the program's `tf`, and programs count on getting version 1's names.
tf = tensorflow if _tf.VERSION.startswith("1.") else _tf

for _name in (
    "KerasDistributeOptimizer",
    "NPUBroadcastGlobalVariablesCallback",
    "keras_to_npu",
    "npu_callbacks_append",
    "npu_clear_session",
    "npu_keras_optimizer",
    "set_keras_session_npu_config",
):
    globals()[_name] = _NeedsCard(
        _name, "Train in a Session or an Estimator, not with Keras's fit."
    )
for _name in (
    "TellMeStepOrLossHook",
    "npu_cpu_ops",
    "npu_rnn",
    "npu_strategy",
    "profiler",
    "scoped_graph_manager",
):
    globals()[_name] = _NeedsCard(_name, "Use TensorFlow's own, or leave it out.")

get_npu_rank_id, get_npu_rank_size = get_rank_id, get_rank_size
get_npu_local_rank_id, get_npu_local_rank_size = get_local_rank_id, get_local_rank_size
npu_tf_optimizer = NPUDistributedOptimizer


class NpuEmptyHook(_tf.train.SessionRunHook):
    pass


def npu_hooks_append(hooks_list: Any = ()) -> list[Any]:
    """Adds the hook that broadcasts rank 0's trainable variables. A list is changed in place."""
    hooks = hooks_list if isinstance(hooks_list, list) else list(hooks_list or ())
    hooks.append(NPUBroadcastGlobalVariablesHook(0))
    return hooks


def npu_config_proto(config_proto: Any = None) -> Any:
    """The config itself, with an `NpuOptimizer` entry, and without what the card cannot run."""
    config = _tf.ConfigProto() if config_proto is None else config_proto
    options = config.graph_options.rewrite_options
    if _plugin.parameters(config) is None:
        options.custom_optimizers.add(name=_plugin.ENTRY)
        options.memory_optimization = options.NO_MEM_OPT
    config.allow_soft_placement, options.remapping = True, options.OFF
    npu_graph_options(config.graph_options)
    return config


def npu_graph_options(graph_options: Any = None) -> Any:
    options = _tf.GraphOptions() if graph_options is None else graph_options
    npu_optimizer_options(options.optimizer_options)
    return options


def npu_optimizer_options(optimizer_options: Any = None) -> Any:
    options = _tf.OptimizerOptions() if optimizer_options is None else optimizer_options
    options.global_jit_level = options.OFF
    return options


def npu_run_config_init(run_config: Any = None) -> Any:
    config = _tf.estimator.RunConfig() if run_config is None else run_config
    return config.replace(session_config=npu_config_proto(config.session_config))


def init_resource(config: Any = None) -> tuple[Any, Any]:
    """A session, and the op for `shutdown_resource`."""
    return _tf.Session(config=npu_config_proto(config)), npu_ops.shutdown_system()


def shutdown_resource(sess: Any, npu_shutdown: Any) -> None:
    sess.run(npu_shutdown)


def close_session(sess: Any) -> None:
    sess.close()
