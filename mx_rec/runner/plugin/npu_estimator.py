"""`NPUEstimator`."""

from __future__ import annotations

import inspect
import os
import tempfile
from typing import Any, Callable

from mx_rec import mode as switches
from mx_rec.compat import tf
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.runner import loops
from mx_rec.runner.plugin import npu_config, npu_hook
from mx_rec.runner.plugin.absent import for_the_card, from_estimator
from mx_rec.runner.plugin.npu_config import NPURunConfig
from mx_rec.runner.plugin.npu_saver import NPUSaver

_Estimator: Any = from_estimator("Estimator")
_EstimatorSpec: Any = from_estimator("EstimatorSpec")
_MODEL_ARGUMENTS = ("features", "labels", "mode", "params", "config")


class NPUEstimatorSpec(_EstimatorSpec):
    """An `EstimatorSpec` with `host_call`: a function, and the tensors that it gets after each step."""

    def __new__(cls, *args: Any, host_call: Any = None, **kwargs: Any) -> Any:
        spec = super().__new__(cls, *args, **kwargs)
        if host_call is None or spec.mode == tf.estimator.ModeKeys.PREDICT:
            return spec
        function, tensors = host_call
        is_training = spec.mode == tf.estimator.ModeKeys.TRAIN
        with tf.control_dependencies([spec.train_op if is_training else spec.loss]):
            tensors = tf.nest.map_structure(tf.identity, tensors)
        called = function(**tensors) if isinstance(tensors, dict) else function(*tensors)
        if is_training:
            return spec._replace(train_op=tf.group(spec.train_op, called))
        with tf.control_dependencies([tf.group(called)]):
            return spec._replace(loss=tf.identity(spec.loss))


class NPUEstimator(_Estimator):
    """An `Estimator` whose ranks start from the same variables, and all save."""

    def __init__(
        self,
        model_fn: Callable[..., Any] | None = None,
        model_dir: Any = None,
        config: NPURunConfig | None = None,
        params: Any = None,
        job_start_file: str = "",
        warm_start_from: Any = None,
    ) -> None:
        if not isinstance(config, NPURunConfig):
            raise ValueError(f"NPUEstimator's config must be an NPURunConfig, not {config!r}.")
        if model_fn is None:
            raise ValueError("NPUEstimator needs a model_fn.")
        if job_start_file:
            if not os.path.isfile(job_start_file):
                raise ValueError(f"NPUEstimator's job_start_file {job_start_file!r} is not a file.")
            for_the_card("NPUEstimator", ["job_start_file"])
        elif switches.is_emulated() and not os.environ.get("JOB_ID"):
            raise ValueError(
                "Load job info failed, please check whether `JOB_ID` is set in environment variable. "
                "mx_rec's init sets it."
            )
        model_dir = (
            model_dir or config.model_dir or tempfile.mkdtemp(prefix="model_dir_", dir=os.getcwd())
        )
        restored = os.environ.get("LOCAL_CHECKPOINT_DIR") or os.environ.get("RESTORE_FROM") or None
        super().__init__(
            _with_hooks(model_fn),
            model_dir,
            npu_config.with_entry(config),
            params or {},
            warm_start_from or restored,
        )


def _with_hooks(model_fn: Callable[..., Any]) -> Callable[..., Any]:
    taken = inspect.signature(model_fn).parameters
    if "features" not in taken:
        raise ValueError(f"model_fn ({model_fn}) must include features argument.")

    def model(features: Any, labels: Any, mode: str, params: Any, config: NPURunConfig) -> Any:
        given = zip(_MODEL_ARGUMENTS, (features, labels, mode, params, config))
        spec = model_fn(**{name: value for name, value in given if name in taken})
        if mode != tf.estimator.ModeKeys.TRAIN or not isinstance(spec, _EstimatorSpec):
            return spec
        hooks: list[tf.train.SessionRunHook] = []
        if get_rank_size() > 1 and not config.horovod_mode:
            hooks.append(npu_hook.NPUBroadcastGlobalVariablesHook(0))
        if config.save_checkpoints_steps or config.save_checkpoints_secs:
            saver = NPUSaver(
                max_to_keep=config.keep_checkpoint_max,
                keep_checkpoint_every_n_hours=config.keep_checkpoint_every_n_hours,
            )
            schedule = config.save_checkpoints_secs, config.save_checkpoints_steps
            hooks.append(npu_hook.NPUCheckpointSaverHook(config.model_dir, *schedule, saver))
        if config.iterations_per_loop > 1:
            hooks.append(npu_hook.SetIterationsVarHook(config.iterations_per_loop))
            spec = spec._replace(train_op=loops.repeating(spec.train_op))
        return spec._replace(training_hooks=(*hooks, *spec.training_hooks))

    return model
