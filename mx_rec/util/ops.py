"""The ops that Rec SDK programs call by hand."""

from __future__ import annotations

from typing import Any

from mx_rec import mode
from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.constants import constants
from mx_rec.constants.constants import EVAL_CHANNEL_ID, TRAIN_CHANNEL_ID
from mx_rec.native import ops
from mx_rec.v1 import graph_model
from mx_rec.v1.lookups import history

__all__ = ["import_host_pipeline_ops"]

_LIBRARIES = (
    constants.LIBREC_TF_NPU_OPS_SO,
    constants.LIBREC_TF_REC_V1_CPU_SO,
    constants.LIBREC_EOS_OPS_SO,
    "libasc_ops.so",  # The one library of older releases.
)


class HostPipelineOps:
    @staticmethod
    def return_timestamp(x: Any) -> tf.Tensor:
        """The wall clock in seconds once `x` is ready, as int64 [1]."""
        with tf.control_dependencies([tf.convert_to_tensor(x)]):
            return tf.reshape(tf.cast(tf.timestamp(), tf.int64), [1])

    @staticmethod
    def set_threshold(value: Any, emb_name: str = "", ids_name: str | None = None) -> tf.Tensor:
        """When run, replaces the access threshold of a table, or with no name of all that have one.

        It gives `value`. What 0 and a higher threshold mean depends on the mode: see docs/api.md.
        An unknown name is a ValueError, and a value that is no integer a TypeError.
        """
        arguments.without_meaning("set_threshold", {"ids_name": ids_name is not None})
        mode.follows_rec_sdk(
            "In Rec SDK, set_threshold(0) stops the counting and keeps the threshold, a higher "
            "threshold hides the keys below it, and checkpoints keep both. Here 0 admits every key, "
            "admitted keys stay visible, and a restore undoes the change."
        )
        state = graph_model.of()
        table = None if emb_name == "" else state.table_named(emb_name)
        threshold = tf.convert_to_tensor(value)
        if not threshold.dtype.is_integer:
            tables = "all tables" if table is None else f"table '{emb_name}'"
            raise TypeError(f"The threshold for {tables} must be an integer, not {value!r}.")
        if table is None:
            return history.set_thresholds(state, tf.cast(threshold, tf.int64))
        with table.backend.host_scope():
            return ops.set_threshold(table.handle, tf.cast(threshold, tf.int64))

    @staticmethod
    def clear_channel(channel_id: int) -> tf.Operation:
        """There is nothing to clear: a prefetched batch has left no trace in any table."""
        arguments.integer("channel_id", channel_id, TRAIN_CHANNEL_ID, EVAL_CHANNEL_ID)
        arguments.without_meaning("clear_channel", {"channel_id": True})
        return tf.no_op(name="clear_channel")


def import_host_pipeline_ops(so_pkg_name: str = constants.LIBREC_TF_NPU_OPS_SO) -> HostPipelineOps:
    """The ops, for the name of any of Rec SDK's op libraries. Another name is a ValueError."""
    arguments.choice("import_host_pipeline_ops's so_pkg_name", so_pkg_name, _LIBRARIES)
    return HostPipelineOps()
