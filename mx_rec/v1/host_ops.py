"""The ops that Rec SDK programs call by hand."""

from __future__ import annotations

from typing import Any

from mx_rec import mode
from mx_rec.backends import shared_memory
from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.constants import constants
from mx_rec.constants.constants import EVAL_CHANNEL_ID, TRAIN_CHANNEL_ID
from mx_rec.native import channel_ops, ops
from mx_rec.v1.lookups import history
from mx_rec.v1.model import graph_model

__all__ = ["import_host_pipeline_ops"]

_LIBRARIES = (
    constants.LIBREC_TF_NPU_OPS_SO,
    constants.LIBREC_TF_REC_V1_CPU_SO,
    constants.LIBREC_EOS_OPS_SO,
    "libasc_ops.so",  # The one library of older releases.
)


class HostPipelineOps:
    """What `import_host_pipeline_ops` returns.

    Example:
        >>> table = create_table(tf.int64, 2, "items", tf.ones_initializer())
        >>> rows = sparse_lookup(table, [7], access_and_evict_config={"access_threshold": 2})
        >>> stricter = import_host_pipeline_ops().set_threshold(5, emb_name="items")
    """

    @staticmethod
    def return_timestamp(x: Any) -> tf.Tensor:
        """Gives the wall clock in seconds, as int64 `[1]`.

        Args:
            x: The clock is read once this tensor is ready.
        """
        with tf.control_dependencies([tf.convert_to_tensor(x)]):
            return tf.reshape(tf.cast(tf.timestamp(), tf.int64), [1])

    @staticmethod
    def set_threshold(value: Any, emb_name: str = "", ids_name: str | None = None) -> tf.Tensor:
        """Builds an op that replaces access thresholds. See docs/api.md#changing-the-threshold.

        Args:
            value: The new threshold, an integer or a tensor.
            emb_name: The table's name. `""` stands for every table that has a threshold.
            ids_name: Rec SDK's. No effect.

        Returns:
            A tensor that makes the change when it is run, and gives `value`.

        Raises:
            TypeError: `value` is no integer.
            ValueError: No table has that name.
        """
        arguments.without_meaning("set_threshold", {"ids_name": ids_name is not None})
        mode.follows_rec_sdk(
            "In Rec SDK, set_threshold(0) stops the counting and keeps the threshold, a higher "
            "threshold hides the keys below it, and checkpoints keep both. Here 0 admits every key, "
            "admitted keys stay visible, and a restore undoes the change."
        )
        model = graph_model.of()
        table = None if emb_name == "" else model.table_named(emb_name)
        threshold = tf.convert_to_tensor(value)
        if not threshold.dtype.is_integer:
            tables = "all tables" if table is None else f"table '{emb_name}'"
            raise TypeError(f"The threshold for {tables} must be an integer, not {value!r}.")
        if table is None:
            return history.set_thresholds(model, tf.cast(threshold, tf.int64))
        with table.backend.host_scope():
            return ops.set_threshold(table.handle, tf.cast(threshold, tf.int64))

    @staticmethod
    def clear_channel(channel_id: int) -> tf.Operation:
        """Gives an op that has nothing to do: a prefetched batch has left no trace in any table.

        Args:
            channel_id: `TRAIN_CHANNEL_ID` or `EVAL_CHANNEL_ID`.
        """
        arguments.integer("channel_id", channel_id, TRAIN_CHANNEL_ID, EVAL_CHANNEL_ID)
        arguments.without_meaning("clear_channel", {"channel_id": True})
        return tf.no_op(name="clear_channel")

    @staticmethod
    def rma_swap_multi_tables(
        swap_in_index: Any,
        swap_out_index: Any,
        table_a: Any,
        table_b: Any,
        table_c: Any,
        table_d: Any,
        table_e: Any,
        table_f: Any,
        table_num: int,
        shm_swap_in: str,
        shm_swap_out: str,
        name: str | None = None,
    ) -> tf.Tensor:
        """Swaps rows of up to six variables through shared memory. See docs/channels.md.

        Args:
            swap_in_index: The int64 rows that get the records of the next message in `shm_swap_in`.
            swap_out_index: The int64 rows whose records first go to `shm_swap_out`.
            table_a, table_b, table_c, table_d, table_e, table_f: Float32 ref variables of one shape.
            table_num: How many of them are swapped. The rest are not used.
            shm_swap_in, shm_swap_out: Addresses from `mxrec_pybind.get_shm_mem`, as decimal text.
            name: The op's.

        Returns:
            Int64 `[48]`, all zeros if the swap was made.

        Raises:
            TypeError: A table is no float32 ref variable.
            ValueError: `table_num` is not from 1 to 6, or an address is no number.
            RuntimeError: There is a card, and Huawei's kernel is not installed.
        """
        arguments.integer("table_num", table_num, 1, channel_ops.MOST_SWAPPED_TABLES)
        tables = [table_a, table_b, table_c, table_d, table_e, table_f][:table_num]
        return shared_memory.by_hand(
            swap_in_index, swap_out_index, tables, shm_swap_in, shm_swap_out, name
        )


def import_host_pipeline_ops(so_pkg_name: str = constants.LIBREC_TF_NPU_OPS_SO) -> HostPipelineOps:
    """Gives the `HostPipelineOps`, which Rec SDK programs call by hand.

    Args:
        so_pkg_name: The name of any of Rec SDK's op libraries. All give the same ops.

    Raises:
        ValueError: Rec SDK has no such library.

    Example:
        >>> import_host_pipeline_ops().return_timestamp(0).shape.as_list()
        [1]
    """
    arguments.choice("import_host_pipeline_ops's so_pkg_name", so_pkg_name, _LIBRARIES)
    return HostPipelineOps()
