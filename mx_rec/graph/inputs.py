"""Which GetNext ops can be given a new pipeline, and why the others cannot."""

from __future__ import annotations

from dataclasses import dataclass

from mx_rec.compat import graphs, tf
from mx_rec.v1.inputs import iterators
from mx_rec.v1.inputs.iterators import FROM_HANDLE, GET_NEXT, Iterators

TO_HANDLE = "IteratorToStringHandle"


@dataclass(frozen=True, eq=False)
class Input:
    get_next: tf.Operation
    iterators: list[tf.Operation]  # Those to replace. Only a string handle can have several.
    handle: tf.Tensor | None  # The string that chooses among them.

    @property
    def is_optional(self) -> bool:
        return self.get_next.type == "IteratorGetNextAsOptional"


def examine(get_next: tf.Operation, known: Iterators) -> Input | str:
    """What stands behind `get_next`, or why it is best left alone."""
    if graphs.has_context(get_next):
        return "it is inside a tf.cond or tf.while_loop"
    source, behind = get_next.inputs[0].op, known.behind(get_next)
    handles = known.like(get_next, FROM_HANDLE)
    if source.type not in FROM_HANDLE:
        if behind != [source]:
            return f"its iterator is of a kind that cannot be replaced ({source.type})"
        if handles:
            return f"its iterator may also be read through '{handles[0].name}'"
        return _obstacle(source, get_next) or Input(get_next, behind, None)
    if handles != [source] or iterators.users(source, *GET_NEXT) != [get_next]:
        return "its iterators may also be read by another GetNext op"
    found = Input(get_next, [op for op in behind if not _obstacle(op, None)], source.inputs[0])
    if found.is_optional:
        return "it reads an optional through a string handle"
    if not found.iterators:
        return "its string handle can name no iterator that can be replaced"
    return _obstacle(source, get_next) or found


def _obstacle(iterator: tf.Operation, reader: tf.Operation | None) -> str | None:
    for op in iterators.users(iterator):
        if op.type in ("SerializeIterator", "DeserializeIterator"):
            return "its iterator is checkpointed, and must resume at the batch where it stopped"
        if op is not reader and op.type not in ("MakeIterator", TO_HANDLE):
            return f"its iterator is also used by '{op.name}'"
    if iterator.type in FROM_HANDLE:
        has_other_use = iterators.initializers(iterator)
        return "its iterator is initialized through a string handle" if has_other_use else None
    if iterator.get_attr("shared_name"):
        return "its iterator has a shared_name, so others may read it"
    if (tf.DeviceSpec.from_string(iterator.device).device_type or "CPU").upper() != "CPU":
        return f"its iterator is on {iterator.device}"
    if iterator.type != iterators.ONE_SHOT and not iterators.initializers(iterator):
        return "its iterator has no dataset yet"
    return None
