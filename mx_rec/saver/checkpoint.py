"""Reads and writes the tables of a checkpoint, with no model. See docs/checkpoints.md.

Importing this module does not import TensorFlow.
"""

from mx_rec.saver.errors import CheckpointError
from mx_rec.saver.reading import (
    NO_TIME,
    Checkpoint,
    Chunk,
    History,
    SavedTable,
    TableIndex,
    open_checkpoint,
)
from mx_rec.saver.writing import TableWriter, write_checkpoint

__all__ = [
    "NO_TIME",
    "Checkpoint",
    "CheckpointError",
    "Chunk",
    "History",
    "SavedTable",
    "TableIndex",
    "TableWriter",
    "open_checkpoint",
    "write_checkpoint",
]
