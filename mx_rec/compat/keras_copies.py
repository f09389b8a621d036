"""Copies a Keras model object by object, with other objects in the place of some.

`clone_model` and `deepcopy` go through `get_config`, which a subclassed model need not have, and run
`__init__` again, which would make the replaced layers anew.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import re
import threading
import types
import weakref
from typing import Any, Iterator

import numpy as np
import tensorflow
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable
from tensorflow.python.trackable import data_structures, resource

from mx_rec.compat import tf
from mx_rec.compat.keras import keras

_Dataset = tensorflow.data.Dataset
_Function = type(tensorflow.function(lambda: None))
_Traced = tensorflow.types.experimental.ConcreteFunction
_PROXIES = (data_structures._DictWrapper, data_structures._TupleWrapper)
_WEAK_MAPS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_LOCK = type(threading.Lock())
_ATOMS = (str, bytes, int, float, type(None), type, types.ModuleType, enum.Enum, np.ndarray)
_SHARED = (*_ATOMS, tf.Tensor, tf.Graph, tf.Operation, resource.CapturableResource)
_MAPS = ("_MapDataset", "_ParallelMapDataset")
_PENDING = "_self_unconditional_deferred_dependencies"
_OUTBOUND = ("_outbound_nodes", "_outbound_nodes_value")  # These also lead into other models.
_TRACED_STEPS = ("train_function", "test_function", "predict_function", "train_tf_function")
_LEFT_BY_LOADING = ("signatures", "keras_api", "_serialized_attributes")
_ADDRESS = re.compile(r"(\d{8,})(_ib-\d+)?")


def is_a(value: Any, *names: str) -> bool:
    """Whether it is of a Keras class with one of these names. Some are private, or in one Keras."""
    return not _keras_bases(type(value)).isdisjoint(names)


def _keras_bases(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__ if is_keras_own(base))


def is_keras_own(definition: Any) -> bool:
    return str(definition.__module__).split(".")[0] in ("keras", "tf_keras")


def is_optimizer(value: Any) -> bool:
    return is_a(value, "Optimizer", "OptimizerV2")


def _is_part(value: Any) -> bool:
    """Parts are what models are made of. Any other object belongs to the part that holds it."""
    kinds = ("Layer", "Operation", "Node", "KerasTensor", "Metric", "Variable")
    return is_a(value, *kinds) or is_optimizer(value)


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", None) or {})
    for kind in type(value).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(value)
    if _PENDING in found:
        found[_PENDING] = {}
    if is_a(value, "Model"):
        found.update({name: None for name in (*_TRACED_STEPS, "_checkpoint") if name in found})
    if is_a(value, "Layer") and "_serialized_attributes" in found:
        _drop(found, _LEFT_BY_LOADING)
    return found


def _drop(attributes: dict[str, Any], names: tuple[str, ...]) -> None:
    gone = [attributes.pop(name) for name in names if name in attributes]
    for name, held in attributes.items():
        if name == "_self_unconditional_checkpoint_dependencies":
            attributes[name] = [each for each in held if each.name not in names]
        elif name == "_self_unconditional_dependency_names":
            attributes[name] = {key: each for key, each in held.items() if key not in names}
        elif name == "_self_tracked_trackables":
            attributes[name] = [each for each in held if not any(each is x for x in gone)]
        elif name == "_obj_reference_counts_dict":
            attributes[name] = type(held)()


def cells_of(function: types.FunctionType) -> dict[str, Any]:
    """The values in its closure."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def codes_of(code: types.CodeType) -> Iterator[types.CodeType]:
    """It, and the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_of(constant)


def _globals_of(function: types.FunctionType) -> dict[str, Any]:
    names = {name for code in codes_of(function.__code__) for name in code.co_names}
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _held_by(value: Any) -> list[Any]:
    kind = type(value)
    if kind in _PROXIES:
        return [value.__wrapped__]
    if issubclass(
        kind, (tensorflow.Variable, weakref.ref, weakref.WeakSet, threading.local, *_WEAK_MAPS)
    ):
        return []
    if issubclass(kind, _Dataset):
        if kind.__name__ in _MAPS:
            return [value._input_dataset, value._map_func._func]
        return [*value._inputs(), *(each.function for each in value._functions())]
    if issubclass(kind, _Function):
        return [value.python_function]
    if issubclass(kind, _Traced):
        return list(value.variables)
    if kind is types.MethodType:
        return [value.__self__, value.__func__]
    held = [each for name, each in _attributes(value).items() if name not in _OUTBOUND]
    if kind is types.FunctionType:
        held += [*cells_of(value).values(), value.__defaults__, value.__kwdefaults__]
    elif issubclass(kind, functools.partial):
        held += [value.func, value.args, value.keywords]
    elif issubclass(kind, dict):
        held += [*dict.keys(value), *dict.values(value)]
    for base in (list, tuple, set, frozenset, collections.deque):
        if issubclass(kind, base):
            held += base.__iter__(value)
    return held


class Contents:
    """Every object that a model holds, however deep, and the parts that hold each one."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.objects: dict[int, Any] = {id(model): model}
        self._parents: dict[int, list[Any]] = collections.defaultdict(list)
        waiting = [model]
        for parent in waiting:
            for held in _held_by(parent):
                if not issubclass(type(held), _SHARED):
                    self._parents[id(held)].append(parent)
                    if id(held) not in self.objects:
                        self.objects[id(held)] = held
                        waiting.append(held)
        for function in [each for each in waiting if type(each) is types.FunctionType]:
            for held in _globals_of(function).values():
                if id(held) in self.objects:
                    self._parents[id(held)].append(function)
        self._own = self._with_parents([each for each in waiting if self._is_state(each)])

    def _is_state(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, weakref.ref):
            return _is_part(value()) and id(value()) in self.objects
        tracked = (tensorflow.Variable, data_structures.TrackableDataStructure, *_PROXIES)
        return issubclass(kind, tracked) or bool(_keras_bases(kind))

    def _with_parents(self, start: list[Any], stops_at_parts: bool = False) -> dict[int, Any]:
        found, waiting = {id(each): each for each in start}, list(start)
        for each in waiting:
            for parent in self._parents.get(id(each), ()):
                if id(parent) not in found:
                    found[id(parent)] = parent
                    if not (stops_at_parts and _is_part(parent)):
                        waiting.append(parent)
        return found

    def is_copied(self, value: Any) -> bool:
        """What holds none of the model's state is shared with a copy."""
        return id(value) in self._own

    def is_variable_or_part(self, value: Any) -> bool:
        return self.is_copied(value) and (_is_part(value) or isinstance(value, tensorflow.Variable))

    def holders(self, value: Any) -> list[Any]:
        """The layers, optimizers and other parts that hold it, with no other part between."""
        found = self._with_parents([value], stops_at_parts=True).values()
        parts = [each for each in found if each is not value and _is_part(each)]
        return [_layer_of(each) if is_a(each, "Node") else each for each in parts]


def _layer_of(node: Any) -> Any:
    return getattr(node, "operation", None) or node.layer


def has_pending_restore(value: Any) -> bool:
    """Whether a checkpoint will give it values when it is built."""
    is_built = getattr(value, "built", False) or getattr(value, "_built", False)
    pending = vars(value).get(_PENDING, {})
    return not is_built and any(places for name, places in pending.items() if name != "keras_api")


class Copier:
    """Makes one copy. Call `replace` for some objects, and then `run`."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._copies: dict[int, Any] = {}
        self._kept: list[Any] = []  # An id names an object only while that lives.
        self._variable_keys: dict[str, str] = {}
        self._layers: list[tuple[Any, Any]] = []
        self._datasets: list[tuple[Any, Any]] = []

    def replace(self, old: Any, new: Any) -> None:
        """A new layer takes the old one's place in the graphs of functional models too."""
        self._remember(old, new)
        if is_a(old, "Layer"):
            self._layers.append((old, new))
        elif isinstance(old, tensorflow.Variable):
            self._variable_keys[old._unique_id] = new._unique_id
        elif is_a(old, "Variable"):
            self.replace(old.value, new.value)

    def run(self) -> Any:
        # Parts are made empty first: graphs are too deep to recurse on, and Keras keeps their ids.
        parts = []
        for old in self._contents.objects.values():
            if issubclass(type(old), tensorflow.Variable):
                self.copy_of(old)
            elif _is_part(old) and id(old) not in self._copies:
                parts.append((old, self._remember(old, object.__new__(type(old)))))
        for old, new in parts:
            self._fill(old, new)
        for _, new in parts:
            if "_checkpoint" in vars(new) and is_a(new, "Model"):
                vars(new)["_checkpoint"] = tensorflow.train.Checkpoint(root=weakref.ref(new))
        for old, new in self._layers:
            new._inbound_nodes.extend(self.copy_of(list(old._inbound_nodes)))
            new._outbound_nodes.extend(self._copied_among(old._outbound_nodes))
        return self.copy_of(self._contents.model)

    def trace_datasets(self) -> None:
        """Once the copy can be called. A dataset that maps a layer then maps the layer's copy."""
        for old, new in self._datasets:
            source = self.copy_of(old._input_dataset)
            if type(old).__name__ in _MAPS:
                made = source.map(self.copy_of(old._map_func._func))
                if any(map(self._contents.is_copied, made._map_func.function.variables)):
                    raise _uncopyable("a dataset whose function finds the model by a global name")
            else:
                made = source.prefetch(old._buffer_size)
            new.__class__ = type(made)
            vars(new).update(vars(made))

    def _remember(self, old: Any, new: Any) -> Any:
        self._kept.append(old)
        self._copies[id(old)] = new
        return new

    def _copied_among(self, values: Any) -> list[Any]:
        return [self._copies[id(each)] for each in values if id(each) in self._copies]

    def _fill(self, old: Any, new: Any) -> Any:
        for name, held in _attributes(old).items():
            copied = self._copied_among(held) if name in _OUTBOUND else self.copy_of(held)
            if name in getattr(old, "__dict__", ()):
                vars(new)[name] = copied
            else:
                object.__setattr__(new, name, copied)
        return new

    def copy_of(self, old: Any) -> Any:
        kind = type(old)
        if kind is int:
            return id(self._copies[old]) if old in self._copies else old
        if kind is str:
            address = _ADDRESS.fullmatch(old)
            if address and int(address[1]) in self._copies:
                return f"{id(self._copies[int(address[1])])}{address[2] or ''}"
            return self._variable_keys.get(old, old)
        if id(old) in self._copies:
            return self._copies[id(old)]
        if issubclass(kind, _SHARED):
            return old
        if kind in (_LOCK, threading.local):
            return threading.Lock() if kind is _LOCK else kind()
        if kind in _PROXIES:
            return self._remember(old, kind(self.copy_of(old.__wrapped__)))
        if kind in _WEAK_MAPS:
            return kind({self._if_copied(k): self._if_copied(v) for k, v in old.items()})
        if issubclass(kind, (list, dict, set, collections.deque)):
            return self._container(old)
        if issubclass(kind, (tuple, frozenset)):
            base: Any = tuple if issubclass(kind, tuple) else frozenset
            items = [self.copy_of(each) for each in old]
            is_same = all(a is b for a, b in zip(items, old))
            return old if is_same else base.__new__(kind, items)
        return self._object(old) if self._contents.is_copied(old) else old

    def _if_copied(self, value: Any) -> Any:
        return self.copy_of(value) if self._contents.is_copied(value) else value

    def _container(self, old: Any) -> Any:
        """Past the methods of a subclass, which would track each item again."""
        bases = (collections.OrderedDict, dict, list, set, collections.deque)
        base: Any = next(each for each in bases if issubclass(type(old), each))
        new = self._remember(old, base.__new__(type(old)))
        if issubclass(base, dict):
            for key, held in base.items(old):
                base.__setitem__(new, self.copy_of(key), self.copy_of(held))
        else:
            limit = [old.maxlen] if base is collections.deque else []
            base.__init__(new, [self.copy_of(each) for each in base.__iter__(old)], *limit)
        if isinstance(old, collections.defaultdict):
            new.default_factory = old.default_factory
        return self._fill(old, new)

    def _object(self, old: Any) -> Any:
        kind = type(old)
        if issubclass(kind, tensorflow.Variable):
            self.replace(old, self._variable(old))
            return self._copies[id(old)]
        if kind is types.FunctionType:
            return self._function(old)
        if issubclass(kind, _Dataset):
            if kind.__name__ not in (*_MAPS, "_PrefetchDataset"):
                raise _uncopyable(f"a {kind.__name__.strip('_')} that reads its weights")
            self.copy_of(old._input_dataset)
            self._datasets.append((old, self._remember(old, object.__new__(kind))))
            return self._copies[id(old)]
        if issubclass(kind, _Traced):
            raise _uncopyable("a function that was traced with its weights")
        if issubclass(kind, weakref.ref):
            new: Any = weakref.ref(self.copy_of(old()))
        elif kind is types.MethodType:
            new = kind(self.copy_of(old.__func__), self.copy_of(old.__self__))
        elif issubclass(kind, functools.partial):
            new = kind(
                self.copy_of(old.func), *self.copy_of(old.args), **self.copy_of(old.keywords)
            )
        elif issubclass(kind, _Function):
            new = tensorflow.function(
                self.copy_of(old.python_function),
                old.input_signature,
                autograph=old._autograph,
                jit_compile=old._jit_compile,
                reduce_retracing=old._reduce_retracing,
            )
        else:
            try:
                new = object.__new__(kind)
            except TypeError:
                raise _uncopyable(f"a {kind.__name__} that holds some of its parts") from None
            return self._fill(old, self._remember(old, new))
        return self._remember(old, new)

    def _variable(self, old: Any) -> Any:
        if is_a(old, "AutoCastVariable"):
            return type(old)(self.copy_of(old._variable))
        if not isinstance(old, BaseResourceVariable):
            raise _uncopyable(f"a {type(old).__name__}, as under a tf.distribute strategy")
        with tf.device(old.device):
            return tensorflow.Variable(
                old.read_value(),
                trainable=old.trainable,
                name=old.name.rpartition(":")[0],
                constraint=old.constraint,
                synchronization=old.synchronization,
                aggregation=old.aggregation,
                shape=old.shape,
            )

    def _function(self, old: Any) -> Any:
        named = {k: v for k, v in _globals_of(old).items() if self._contents.is_copied(v)}
        scope = dict(old.__globals__) if named else old.__globals__
        cells = {name: types.CellType() for name in old.__code__.co_freevars}
        new = types.FunctionType(old.__code__, scope, old.__name__, None, tuple(cells.values()))
        self._remember(old, new)
        scope.update(self.copy_of(named))
        for name, held in cells_of(old).items():
            cells[name].cell_contents = self._if_copied(held)
        new.__defaults__ = self.copy_of(old.__defaults__)
        new.__kwdefaults__ = self.copy_of(old.__kwdefaults__)
        new.__module__, new.__qualname__ = old.__module__, old.__qualname__
        return self._fill(old, new)


def _uncopyable(what: str) -> ValueError:
    return ValueError(
        f"The model cannot be converted, as it holds {what}, and a copy would go on using the "
        "original. Convert the model without it, and make it afterwards from the converted model."
    )


def empty_like(variable: Any) -> Any:
    """A slot with no rows, as an optimizer has for a table's token."""
    zeros = tf.zeros([0, variable.shape[1]], variable.dtype)
    if isinstance(variable, tensorflow.Variable):
        return tensorflow.Variable(zeros, trainable=False, name=variable.name.rpartition(":")[0])
    return keras.Variable(zeros, trainable=False, name=variable.name)
