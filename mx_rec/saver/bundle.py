"""The TensorFlow side of a checkpoint: finding it, its tables' entries, and its dense variables."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any, Iterator, Mapping

import numpy as np

from mx_rec.compat import tf
from mx_rec.compat.saved_models import TrackableObjectGraph
from mx_rec.embedding import checkpoint
from mx_rec.files import absolute, atomic_write, path_of
from mx_rec.native.checkpoint_ops import entry_name
from mx_rec.saver.errors import CheckpointError, OtherFormatError

FROZEN_SCOPE = "mx_rec_frozen"  # How the names of the variables that `freeze` adds begin.
OBJECTS = "_CHECKPOINTABLE_OBJECT_GRAPH"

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
    if os.path.basename(path) in ("checkpoint", "saved_model.pb") and path_of(path).is_file():
        path = os.path.dirname(path) or "."
    candidates = [
        path,
        _SUFFIX.sub("", path),
        os.path.join(path, "variables", "variables"),
        *_latest_in(path),
    ]
    for prefix in candidates:
        if path_of(prefix + ".index").is_file():
            return prefix
    raise FileNotFoundError(
        "it is not a checkpoint's prefix, such as model.ckpt-100, a directory with a latest "
        "checkpoint, or a SavedModel."
    )


def _latest_in(directory: str) -> list[str]:
    if not directory or not path_of(directory).is_dir():
        return []
    state = _state_of(directory)
    if state is None:
        indexes = [one.name for one in path_of(directory).iterdir() if one.name.endswith(".index")]
        return [os.path.join(directory, _SUFFIX.sub("", indexes[0]))] if len(indexes) == 1 else []
    # The state of a directory that was moved or copied still names the old one.
    latest = state.model_checkpoint_path
    return [os.path.join(directory, os.path.basename(latest)), latest]


def _state_of(directory: str) -> Any:
    path = path_of(directory) / "checkpoint"
    if not path.is_file() or path.stat().st_size == 0:
        return None
    return tf.train.get_checkpoint_state(directory)


def read_entries(prefix: str) -> list[bytes]:
    """The manifest of each table, in the order of their names."""
    manifests = list(dict.fromkeys(checkpoint.manifests(prefix).values()))  # Keras lists one twice.
    names = tf.train.NewCheckpointReader(prefix).get_variable_to_dtype_map()
    # Freezing copies the export's variables files, manifests and all, and leaves its rows behind.
    is_frozen = any(name.startswith(FROZEN_SCOPE) for name in names)
    if manifests and is_frozen and not path_of(f"{prefix}.sparse").is_dir():
        raise OtherFormatError(
            f"'{prefix}' belongs to a frozen model, whose tables are ordinary variables. Give the "
            "export that it was frozen from, or a checkpoint."
        )
    return manifests


class DenseVariables:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        with reported(prefix):
            self._reader = tf.train.NewCheckpointReader(prefix)
            dtypes = self._reader.get_variable_to_dtype_map()
        self.names = sorted(
            name
            for name, dtype in dtypes.items()
            if dtype.is_numpy_compatible and not name.endswith(entry_name(""))
        )

    def read(self, name: str) -> np.ndarray:
        """Checks the checksum."""
        with reported(self._prefix):
            value = self._reader.get_tensor(name)
        return np.asarray(value, object if isinstance(value, bytes) else None)

    def verify(self) -> None:
        for name in self.names:
            self.read(name)

    def full_names(self) -> dict[str, str]:
        """The variables' own names, in a checkpoint that names them by their place among objects."""
        if OBJECTS not in self.names:
            return {}
        objects = TrackableObjectGraph.FromString(self.read(OBJECTS).item()).nodes
        return {a.checkpoint_key: a.full_name for one in objects for a in one.attributes}

    def global_step(self) -> int | None:
        step = self.read("global_step") if "global_step" in self.names else None
        return int(step) if step is not None and step.ndim == 0 and step.dtype.kind == "i" else None


def make_latest(prefix: str) -> None:
    """The directory's other checkpoints stay listed, so that a job that resumes still deletes them."""
    directory, name = os.path.split(absolute(prefix))
    state = _state_of(directory)
    listed = [] if state is None else state.all_model_checkpoint_paths
    # Relative, so that the directory can be moved.
    paths = [os.path.basename(p) if os.path.dirname(p) == directory else p for p in listed]
    state = tf.train.generate_checkpoint_state_proto("/", name, [p for p in paths if p != name])
    with atomic_write(path_of(directory) / "checkpoint") as file:
        file.write(str(state).encode())


def write(prefix: str, manifests: Mapping[str, bytes], dense: Mapping[str, Any]) -> None:
    arrays = {name: np.asarray(value) for name, value in dense.items()}
    for table, manifest in manifests.items():
        arrays[entry_name(table)] = np.frombuffer(manifest, np.uint8)
    if not arrays:
        raise ValueError("A checkpoint needs at least one table or dense array.")
    save_arrays(prefix, arrays)


def save_arrays(prefix: str, arrays: Mapping[str, np.ndarray], shape_and_slice: str = "") -> None:
    with host_session() as session:
        inputs = [tf.placeholder(tf.as_dtype(array.dtype)) for array in arrays.values()]
        slices = [shape_and_slice] * len(arrays)
        save = tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=list(arrays), shape_and_slices=slices, tensors=inputs
        )
        session.run(save, dict(zip(inputs, arrays.values())))


def copy(prefix: str, out: str, changed: Mapping[str, np.ndarray]) -> None:
    """Copies a checkpoint's tensors, of any type. Those in `changed` are replaced or added."""
    dtypes = tf.train.NewCheckpointReader(prefix).get_variable_to_dtype_map()
    kept = sorted(set(dtypes) - set(changed))
    with host_session() as session:
        tensors = tf.raw_ops.RestoreV2(
            prefix=prefix,
            tensor_names=kept,
            shape_and_slices=[""] * len(kept),
            dtypes=[dtypes[name] for name in kept],
        )
        save = tf.raw_ops.SaveV2(
            prefix=out,
            tensor_names=[*kept, *changed],
            shape_and_slices=[""] * (len(kept) + len(changed)),
            tensors=[*tensors, *map(tf.constant, changed.values())],
        )
        session.run(save)


def host_session() -> tf.Session:
    """With a graph of its own, which a `with` block makes the default."""
    return tf.Session(graph=tf.Graph(), config=tf.ConfigProto(device_count={"GPU": 0}))
