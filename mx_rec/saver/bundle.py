"""The TensorFlow side of a checkpoint: finding it, and the tables' entries in it."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any, Iterator, Mapping

import numpy as np

from mx_rec.compat import tf
from mx_rec.files import atomic_write
from mx_rec.native.checkpoint_ops import entry_name
from mx_rec.saver.errors import CheckpointError, OtherFormatError

FROZEN_SCOPE = "mx_rec_frozen"  # How the names of the variables that `freeze` adds begin.

_MANIFEST_START = b"format=mx_rec.table\n"
_SUFFIX = re.compile(r"\.(index|meta|sparse|data-\d{5}-of-\d{5})$")


@contextlib.contextmanager
def reported(path: str) -> Iterator[None]:
    """Turns what TensorFlow and the file system raise into a CheckpointError."""
    try:
        yield
    except (tf.errors.OpError, OSError, UnicodeError, IndexError, RuntimeError) as error:
        reason = getattr(error, "message", error)
        raise CheckpointError(f"Cannot use checkpoint '{path}': {reason}") from None


def resolve(path: str) -> str:
    """The prefix that `path` stands for."""
    path = path.rstrip("/") or path
    if os.path.basename(path) in ("checkpoint", "saved_model.pb") and os.path.isfile(path):
        path = os.path.dirname(path) or "."
    candidates = [
        path,
        _SUFFIX.sub("", path),
        os.path.join(path, "variables", "variables"),
        *_latest_in(path),
    ]
    for prefix in candidates:
        if os.path.isfile(prefix + ".index"):
            return prefix
    raise FileNotFoundError(
        "it is not a checkpoint's prefix, such as model.ckpt-100, a directory with a latest "
        "checkpoint, or a SavedModel."
    )


def _latest_in(directory: str) -> list[str]:
    if not os.path.isdir(directory):
        return []
    state = tf.train.get_checkpoint_state(directory) if _has_state(directory) else None
    if state is None:
        indexes = [name for name in os.listdir(directory) if name.endswith(".index")]
        return [os.path.join(directory, _SUFFIX.sub("", indexes[0]))] if len(indexes) == 1 else []
    # The state of a directory that was moved or copied still names the old one.
    latest = state.model_checkpoint_path
    return [os.path.join(directory, os.path.basename(latest)), latest]


def _has_state(directory: str) -> bool:
    path = os.path.join(directory, "checkpoint")
    return os.path.isfile(path) and os.path.getsize(path) > 0


def read_entries(prefix: str) -> list[bytes]:
    """The manifest of each table, in the order of their names."""
    reader = tf.train.NewCheckpointReader(prefix)
    dtypes = reader.get_variable_to_dtype_map()
    entries = (
        reader.get_tensor(name).tobytes()
        for name, dtype in sorted(dtypes.items())
        if name.endswith(entry_name("")) and dtype == tf.uint8
    )
    manifests = [entry for entry in entries if entry.startswith(_MANIFEST_START)]
    # Freezing copies the export's variables files, manifests and all, and leaves its rows behind.
    is_frozen = any(name.startswith(FROZEN_SCOPE) for name in dtypes)
    if manifests and is_frozen and not os.path.isdir(f"{prefix}.sparse"):
        raise OtherFormatError(
            f"'{prefix}' belongs to a frozen model, whose tables are ordinary variables. Give the "
            "export that it was frozen from, or a checkpoint."
        )
    return manifests


def make_latest(prefix: str) -> None:
    """The directory's other checkpoints stay listed, so that a job that resumes still deletes them."""
    directory, name = os.path.split(os.path.abspath(prefix))
    state = tf.train.get_checkpoint_state(directory) if _has_state(directory) else None
    listed = [] if state is None else state.all_model_checkpoint_paths
    # Relative, so that the directory can be moved.
    paths = [os.path.basename(p) if os.path.dirname(p) == directory else p for p in listed]
    state = tf.train.generate_checkpoint_state_proto("/", name, [p for p in paths if p != name])
    with atomic_write(Path(directory, "checkpoint")) as file:
        file.write(str(state).encode())


def write(prefix: str, manifests: Mapping[str, bytes], dense: Mapping[str, Any]) -> None:
    arrays = {name: np.asarray(value) for name, value in dense.items()}
    for table, manifest in manifests.items():
        arrays[entry_name(table)] = np.frombuffer(manifest, np.uint8)
    if not arrays:
        raise ValueError("A checkpoint needs at least one table or dense array.")
    with tf.Graph().as_default():
        inputs = [tf.placeholder(tf.as_dtype(array.dtype)) for array in arrays.values()]
        save = tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=list(arrays),
            shape_and_slices=[""] * len(arrays),
            tensors=inputs,
        )
        with tf.Session() as session:
            session.run(save, dict(zip(inputs, arrays.values())))
