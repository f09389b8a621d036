"""The errors that reading or writing a checkpoint raises."""

from __future__ import annotations

import contextlib
from typing import Iterator

from mx_rec.native import engine


class CheckpointError(Exception):
    """A checkpoint is missing, damaged or cannot be written. The text names the file."""


class OtherFormatError(CheckpointError):
    """The path is a frozen model's or Rec SDK's. It may be whole, and holds no files of ours."""


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """For calls of the engine, whose messages already name the file."""
    try:
        yield
    except engine.EngineError as error:
        raise CheckpointError(str(error)) from None
