"""`npu_scope`: attributes of the ops that are built inside."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager

from mx_rec.compat import devices, plugin
from mx_rec.runner.plugin.absent import for_the_card


def without_npu_compile_scope() -> ContextManager[object]:
    return devices.flagged(plugin.STAYS_ON_HOST)


def keep_dtype_scope() -> ContextManager[object]:
    """Without a card no op changes its type, in the scope or out of it."""
    return contextlib.nullcontext()


def npu_variable_scope(placement: Any = None) -> ContextManager[object]:
    for_the_card("npu_variable_scope")
    return contextlib.nullcontext()
