"""What differs between a CPU and an accelerator."""

from __future__ import annotations

from mx_rec.backends.base import Backend
from mx_rec.backends.cpu import CpuBackend

NAMES = ("auto", "cpu")


def choose(name: str, static_shapes: bool, device: str | None = None) -> Backend:
    """A new backend for one graph."""
    return CpuBackend()
