"""`rma_swap_multi_tables`: Huawei's kernel on a real card, and ours anywhere else."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import Any, Sequence

from mx_rec import mode
from mx_rec.backends import npu
from mx_rec.compat import functions, tf
from mx_rec.compat.variables import RefVariable, buffer_of
from mx_rec.native import channel_ops, library
from mx_rec.native.channel_ops import MOST_SWAPPED_TABLES, SWAP_STATUSES

HUAWEI_OP = "RmaSwapMultiTables"
# Below a vendor's folder of custom ops, with a folder for each chip.
_KERNEL = "op_impl/ai_core/tbe/kernel/*/rma_swap_multi_tables"
_BY_HAND_TIMEOUT_S = 60.0
NO_KERNEL = (
    "Huawei's kernel for rma_swap_multi_tables, which is Rec SDK's custom op pcie_through, is not "
    "installed under ASCEND_OPP_PATH/vendors or in ASCEND_CUSTOM_OPP_PATH."
)


def is_real_card() -> bool:
    return npu.installed() is not None and not mode.is_emulated()


def has_huawei_kernel() -> bool:
    vendors = [Path(p) for p in os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(os.pathsep) if p]
    if os.environ.get("ASCEND_OPP_PATH"):
        vendors += Path(os.environ["ASCEND_OPP_PATH"]).glob("vendors/*")
    return any(any(vendor.glob(_KERNEL)) for vendor in vendors)


def on_card(
    in_rows: tf.Tensor,
    out_rows: tf.Tensor,
    tables: Sequence[tf.Tensor],
    swap_in: int,
    swap_out: int,
    timeout_s: float,
    name: str | None = None,
) -> tf.Tensor:
    """Huawei's kernel has a timeout of its own, which it reports in its result."""
    if not is_real_card():
        return channel_ops.rma_swap(in_rows, out_rows, tables, swap_in, swap_out, timeout_s, name)
    graph = tf.get_default_graph()
    _declare_huawei_op(graph)
    values = [tf.convert_to_tensor(table) for table in tables]
    values += values[:1] * (MOST_SWAPPED_TABLES - len(values))
    attributes = {
        "table_num": tf.AttrValue(i=len(tables)),
        "shm_swap_in": tf.AttrValue(s=b"%d" % swap_in),
        "shm_swap_out": tf.AttrValue(s=b"%d" % swap_out),
    }
    inputs = [in_rows, out_rows, *values]
    types = [each.dtype.base_dtype for each in inputs]
    op = graph.create_op(HUAWEI_OP, inputs, [tf.int64], types, name, attributes)
    return library.shaped(op.outputs[0], [SWAP_STATUSES])


def by_hand(
    in_rows: Any,
    out_rows: Any,
    tables: Sequence[Any],
    swap_in: str,
    swap_out: str,
    name: str | None,
) -> tf.Tensor:
    """For a program that has its own variables and queues."""
    if is_real_card() and not has_huawei_kernel():
        raise RuntimeError(f"{NO_KERNEL} Install it, or swap with get_next and outfeed_enqueue_op.")
    for table in tables:
        if not isinstance(table, RefVariable) or table.dtype.base_dtype != tf.float32:
            raise TypeError(
                "rma_swap_multi_tables writes its tables in place, so each must be a float32 "
                f"variable made with use_resource=False, unlike {table!r}."
            )
    for address in (swap_in, swap_out):
        if not (isinstance(address, str) and address.isdecimal() and int(address) < 2**63):
            raise ValueError(f"A queue's address is str(get_shm_mem(...)), not {address!r}.")
    in_rows, out_rows = (tf.convert_to_tensor(rows, tf.int64) for rows in (in_rows, out_rows))
    buffers = [buffer_of(table) for table in tables]
    addresses = int(swap_in), int(swap_out)
    return on_card(in_rows, out_rows, buffers, *addresses, _BY_HAND_TIMEOUT_S, name)


def _declare_huawei_op(graph: tf.Graph) -> None:
    try:
        functions.op_def(graph, HUAWEI_OP)
    except (tf.errors.NotFoundError, RuntimeError):  # By the release.
        ctypes.CDLL(str(library.PATH)).MxrecDeclareHuaweiSwap()
