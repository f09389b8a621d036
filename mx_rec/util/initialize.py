"""`init`, Rec SDK's view of the settings and the default graph, and its older releases' getters."""

from __future__ import annotations

from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.constants.constants import EVAL_CHANNEL_ID, TRAIN_CHANNEL_ID
from mx_rec.distributed.ranks import get_rank_id, get_rank_size
from mx_rec.embedding.initialization import init, terminate_config_initializer
from mx_rec.util.ops import HostPipelineOps, import_host_pipeline_ops
from mx_rec.v1.config_view import ConfigInitializer

__all__ = [
    "ConfigInitializer",
    "clear_channel",
    "get_host_pipeline_ops",
    "get_initializer",
    "get_rank_id",
    "get_rank_size",
    "get_use_dynamic_expansion",
    "init",
    "terminate_config_initializer",
]


def get_initializer(is_training: bool) -> tf.Operation | None:
    """The same as `ConfigInitializer`'s `train_params_config.get_initializer`.

    Args:
        is_training: Whether the training input is meant, or the evaluation's.

    Returns:
        The op that starts that input after the rewrite, or None before it.

    Example:
        >>> get_initializer(is_training=True) is None
        True
    """
    return ConfigInitializer.get_instance().train_params_config.get_initializer(is_training)


def get_use_dynamic_expansion() -> bool:
    """Gives what `init` was given as `use_dynamic_expansion`.

    Example:
        >>> get_use_dynamic_expansion()
        False
    """
    return ConfigInitializer.get_instance().use_dynamic_expansion


def get_host_pipeline_ops() -> HostPipelineOps:
    """Gives the same as `import_host_pipeline_ops()`.

    Example:
        >>> now = get_host_pipeline_ops().return_timestamp(0)
    """
    return import_host_pipeline_ops()


def clear_channel(is_train_channel: bool = False) -> tf.Operation:
    """Gives an op that has nothing to do: a prefetched batch has left no trace in any table.

    Args:
        is_train_channel: Rec SDK's. No effect.

    Example:
        >>> clear_channel(is_train_channel=True).type
        'NoOp'
    """
    is_train = arguments.flag("is_train_channel", is_train_channel)
    return HostPipelineOps.clear_channel(TRAIN_CHANNEL_ID if is_train else EVAL_CHANNEL_ID)
