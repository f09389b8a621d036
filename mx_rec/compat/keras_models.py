"""What converting a model needs of the private API of Keras's layers, graphs and optimizers."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, Iterator, Mapping, Sequence

from mx_rec.compat import callers
from mx_rec.compat.keras import IS_KERAS_3, keras
from mx_rec.compat.keras_copies import is_a, is_keras_own

_MATRIX = "_embeddings" if IS_KERAS_3 else "embeddings"
# An optimizer's lists of slots, in the order of a fused rule's.
_ROW_WISE_SLOT_LISTS = ("_row_accumulators", "_row_velocities")  # Of `mx_rec.keras.rowwise`.
_SLOT_LISTS = ("_accumulators", "_linears", "_momentums", "_velocities", *_ROW_WISE_SLOT_LISTS)
_UNUSED_SLOT_LISTS = ("momentums", "_accumulated_gradients")


def layers_of(model: Any, recursive: bool = True) -> list[Any]:
    return list(model._flatten_layers(include_self=recursive, recursive=recursive))


def matrix_of(embedding: Any) -> Any:
    """None until it is built."""
    return vars(embedding).get(_MATRIX)


def initial_weights(embedding: Any) -> Any:
    """The matrix that Keras 2 keeps from `weights=` until the layer is built, or None."""
    given = getattr(embedding, "_initial_weights", None)
    return None if given is None else given[0]


def has_own_losses(embedding: Any) -> bool:
    from_regularizer = embedding.built and embedding.embeddings_regularizer is not None
    return len(getattr(embedding, "_callable_losses", ())) > from_regularizer


def input_arguments(layer: Any) -> dict[str, Any]:
    """With these, a Sequential of Keras 2 knows its input from its first layer."""
    shape = getattr(layer, "_batch_input_shape", None)
    return {} if shape is None else {"batch_input_shape": shape}


def stop_compiling_with_xla(model: Any) -> bool:
    """Gives whether it did."""
    if not getattr(model, "_jit_compile", None):
        return False
    model._jit_compile = False
    model._compile_config.config["jit_compile"] = False
    return True


def stop_tracing_call(layer: Any) -> None:
    """Takes any `tf.function` off its `call`."""
    plain = getattr(layer.call, "python_function", None)
    if plain is not None:
        of_class = None if "call" in vars(layer) else inspect.getattr_static(layer, "call")
        vars(layer)["call"] = plain if of_class is None else of_class.python_function.__get__(layer)


def calls_in(model: Any) -> list[tuple[Any, Any]] | None:
    """Each layer or op of its graph, with each one that it feeds. None stands for the outside.

    Gives None if it has no graph, or a `call` of its own.
    """
    if not is_a(model, "Sequential", "Functional") or not is_keras_own(type(model).call):
        return None
    if is_a(model, "Sequential"):
        return list(zip([None, *model.layers], [*model.layers, None]))
    calls = [(tensor._keras_history[0], None) for tensor in model.outputs]
    for nodes in model._nodes_by_depth.values():
        for node in nodes:
            called = node.operation if IS_KERAS_3 else node.layer
            if is_a(called, "NotEqual") and _is_zero(node.arguments.args[-1]):
                continue  # It makes a mask.
            inputs = node.input_tensors if IS_KERAS_3 else node.keras_inputs
            calls += [(tensor._keras_history[0], called) for tensor in inputs]
    return calls


def _is_zero(value: Any) -> bool:
    return isinstance(value, int) and value == 0


def is_built(optimizer: Any) -> bool:
    return bool(optimizer.built if IS_KERAS_3 else getattr(optimizer, "_built", False))


def steps_so_far(optimizer: Any) -> int:
    """Of any optimizer, also a legacy one that has no counter yet."""
    counter = getattr(optimizer, "_iterations", None)
    return 0 if counter is None else int(counter.numpy())


def place_of(optimizer: Any, variable: Any) -> int | None:
    """Among the variables that it was built with."""
    places = getattr(optimizer, "_trainable_variables_indices" if IS_KERAS_3 else "_index_dict", {})
    return places.get(optimizer._var_key(variable)) if places and variable is not None else None


def slots_of(optimizer: Any, variable: Any) -> tuple[list[Any], list[Any]]:
    """Those that a fused rule has too, in its order, and the others."""
    place = place_of(optimizer, variable)

    def among(names: Sequence[str]) -> list[Any]:
        lists = [getattr(optimizer, name, None) for name in names if place is not None]
        return [each[place] for each in lists if each and each[place] is not None]

    return among(_SLOT_LISTS), among(_UNUSED_SLOT_LISTS)


def exclude_from_decay(optimizer: Any, variable: Any) -> None:
    """Even once it is built."""
    earlier = getattr(optimizer, "_exclude_from_weight_decay", ())
    keys = [*earlier, optimizer._var_key(variable)]
    vars(optimizer)["_exclude_from_weight_decay"] = set(keys) if IS_KERAS_3 else keys


def stored_matrix(store: Any) -> Any:
    """The matrix that an `Embedding` saved there, which is read only as it is sliced if it can be."""
    group = getattr(store, "_h5_entry_group", store)
    if not hasattr(group, "file") or type(group.get("0", getlink=True)).__name__ != "HardLink":
        return store["0"]
    stored = group["0"]
    return store["0"] if stored.external or stored.is_virtual else stored


class SavedMatrix:
    """An `Embedding`'s variable in a TensorFlow checkpoint that is being restored."""

    def __init__(self, position: Any) -> None:
        self.prefix: str = position.checkpoint.save_path_string
        self._nodes, self._number = position.checkpoint.object_graph_proto.nodes, position.proto_id
        self._shapes = position.checkpoint.shape_map
        self.key: str = self._key(self._number)
        self.shape = tuple(self._shapes[self.key])

    def _key(self, number: int) -> str:
        return str(self._nodes[number].attributes[0].checkpoint_key)

    def _children(self, number: int | None) -> Mapping[str, int]:
        children = () if number is None else self._nodes[number].children
        return {child.local_name: child.node_id for child in children}

    def _slots(self) -> Iterator[tuple[str, int]]:
        name = self._nodes[self._number].attributes[0].full_name
        for lists in map(self._children, range(len(self._nodes))):
            trained = self._children(lists.get("_trainable_variables"))
            for kind in (*_SLOT_LISTS, *_UNUSED_SLOT_LISTS):
                shape = (self.shape[0], 1) if kind in _ROW_WISE_SLOT_LISTS else self.shape
                for place, slot in self._children(lists.get(kind)).items():
                    saved = self._nodes[slot].attributes
                    if not saved or tuple(self._shapes[self._key(slot)]) != shape:
                        continue
                    if IS_KERAS_3:
                        is_its = trained.get(place) == self._number
                    else:
                        is_its = saved[0].full_name.endswith(f"/{name}")
                    if is_its:
                        yield kind, slot

    def take(self) -> dict[str, str]:
        """Keeps TensorFlow from restoring it and its slots. Gives their keys, by Keras's names."""
        slots = list(self._slots())
        keys = {kind.strip("_"): self._key(slot) for kind, slot in slots if kind in _SLOT_LISTS}
        # An optimizer may have led the restore to them already. It reads nothing until its walk ends.
        queued = (callers.locals_of("_restore_descendants", 12) or {}).get("tensor_saveables", {})
        for number in (self._number, *(slot for _, slot in slots)):
            for name in [name for name in queued if self._key(number).startswith(name)]:
                del queued[name]
            del self._nodes[number].attributes[:]
        return keys


def on_saved_matrix(layer: Any, token: Any, receive: Callable[[SavedMatrix], None]) -> None:
    """Calls `receive` when a restore finds a matrix for a layer that now has only a token.

    In Keras 3 a checkpoint may reach the matrix through the optimizer alone, and so find the token.
    """
    layer._delete_tracking(_MATRIX)  # Keras 2 also tracks a weight by its name.

    def children(owner: Any, *args: Any, **kwargs: Any) -> Any:
        restoring = callers.locals_of("_queue_children_for_restoration", 6)
        position = restoring and restoring["checkpoint_position"]
        if position and owner is layer:
            found = [x.node_id for x in position.object_proto.children if x.local_name == _MATRIX]
            position = found and position.create_child_position(found[0])
        if position and position.object_proto.attributes and SavedMatrix(position).shape[0]:
            receive(SavedMatrix(position))
        return type(owner)._trackable_children(owner, *args, **kwargs)

    for owner in (layer, token) if IS_KERAS_3 else (layer,):
        vars(owner)["_trackable_children"] = functools.partial(children, owner)


def is_stock_embedding(layer: Any) -> bool:
    return isinstance(layer, keras.layers.Embedding)
