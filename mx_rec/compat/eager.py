"""Runs a few ops at once, in any release and whatever graph is being built."""

from __future__ import annotations

from typing import ContextManager

from tensorflow.python.eager import context


def eagerly() -> ContextManager[object]:
    return context.eager_mode()
