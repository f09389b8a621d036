"""Which types of op the card has."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import pathlib
from typing import Mapping

from mx_rec.compat import sessions, tf

_NOT_NUMBERS = {dtype.as_datatype_enum for dtype in (tf.string, tf.resource, tf.variant)}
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


@dataclasses.dataclass(frozen=True)
class SupportedOps:
    """CANN's list, as whether each op is gray. With no list, every stock op on numbers."""

    listed: Mapping[str, bool] | None = None

    @classmethod
    def read(cls, path: str) -> SupportedOps:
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
        return cls({op: entry.get("isGray", False) for op, entry in entries.items()})

    def has(self, op: str, is_mixed: bool) -> bool:
        if self.listed is None:
            return _is_stock_and_numeric(op)
        return op in self.listed and not (is_mixed and self.listed[op])


@functools.lru_cache(maxsize=None)
def _is_stock_and_numeric(op: str) -> bool:
    if op.startswith("_") or not hasattr(tf.raw_ops, op) or any(w in op for w in _HOST_WORDS):
        return False
    if op in _NUMERIC or op.startswith(_NUMERIC_PREFIXES):
        return True
    signature = sessions.op_def(op)
    return all(
        arg.type not in _NOT_NUMBERS for arg in (*signature.input_arg, *signature.output_arg)
    )
