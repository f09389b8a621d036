"""Which types of op the card has."""

from __future__ import annotations

import functools
import json
import os
import pathlib

from mx_rec.compat import tf
from mx_rec.emulator import nodes

# What stands for Huawei's GetNext, OutfeedEnqueueOp and RmaSwapMultiTables, and OutfeedDequeueOp.
CHANNEL_OPS = ("MxRecCardGetNext", "MxRecCardOutfeedEnqueue", "MxRecRmaSwap")
OUTFEED_DEQUEUES = ("MxRecOutfeedDequeue", "OutfeedDequeueOp")

# Their numbers are behind a handle, or their strings only make a message.
_NUMERIC_PREFIXES = ("Resource", "TensorList", "Optional")
_NUMERIC = {
    "Assert",
    "AssignAddVariableOp",
    "AssignSubVariableOp",
    "AssignVariableOp",
    "DestroyResourceOp",
    "EmptyTensorList",
    "ReadVariableOp",
    "VarHandleOp",
    "VarIsInitializedOp",
    "VariableShape",
}
# Their signatures are of numbers, and their work is the host's.
_HOST_WORDS = ("PyFunc", "Print", "Timestamp", "Stage", "Collective", "Accumulator", "MapPeek")


def read(path: str) -> dict[str, bool]:
    """CANN's list, as whether each op is gray."""
    remedy = "Give the npu_supported_ops.json under CANN's opp/built-in/framework/tensorflow."
    try:
        entries = json.loads(pathlib.Path(os.path.expanduser(path)).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"Cannot read the card's ops from {path}: {error}. {remedy}") from None
    if not isinstance(entries, dict) or not entries:
        raise ValueError(f"{path} is not a JSON object with an entry for each op. {remedy}")
    for op, entry in entries.items():
        if not isinstance(entry, dict) or not isinstance(entry.get("isGray", False), bool):
            raise ValueError(
                f'In {path}, the entry for {op!r} is not like {{"isGray": false}}. {remedy}'
            )
    return {op: entry.get("isGray", False) for op, entry in entries.items()}


@functools.lru_cache(maxsize=None)
def is_stock_and_numeric(op: str) -> bool:
    if op.startswith("_") or not hasattr(tf.raw_ops, op) or any(w in op for w in _HOST_WORDS):
        return False
    if op in _NUMERIC or op.startswith(_NUMERIC_PREFIXES):
        return True
    signature = nodes.op_def(op)
    return all(
        arg.type not in nodes.NOT_NUMBERS for arg in (*signature.input_arg, *signature.output_arg)
    )
