"""Finds the code that reads an `Embedding`'s matrix. It runs none: a model may have no input yet."""

from __future__ import annotations

import dis
import inspect
import types
from typing import Any, Iterator

from mx_rec.compat import keras_copies, keras_models
from mx_rec.compat.keras_copies import Contents

_MATRIX = ("embeddings", "_embeddings")
_WEIGHTS = (
    "weights",
    "variables",
    "trainable_weights",
    "trainable_variables",
    "get_weights",
    "set_weights",
)
_NORMS = {"l2_loss", "norm", "square", "abs", "l1", "l2", "regularizer"}
_LIBRARIES = ("keras", "tf_keras", "tensorflow", "builtins", "mx_rec")
_UNKNOWN = object()


def find(contents: Contents) -> dict[int, str]:
    """By the id of each layer whose matrix is read, the name of a function that reads it."""
    found: dict[int, str] = {}
    for function, instance in _functions(contents):
        for layer in _read_by(function, contents, instance):
            found.setdefault(id(layer), function.__qualname__)
    return found


def penalties(contents: Contents) -> dict[int, str]:
    """As `find`, for functions that name both a list of weights and a norm. That proves nothing."""
    found: dict[int, str] = {}
    for function, instance in _functions(contents):
        names = {
            name for code in keras_copies.codes_of(function.__code__) for name in code.co_names
        }
        if names & _NORMS and names.intersection(_WEIGHTS):
            for layer in _in_reach(instance, contents):
                if keras_models.is_stock_embedding(layer):
                    found.setdefault(id(layer), function.__qualname__)
    return found


def _functions(contents: Contents) -> Iterator[tuple[types.FunctionType, Any]]:
    """The user's, each with the object whose method it is, or None."""
    everything = list(contents.objects.values())
    bound = {each.__func__: each.__self__ for each in everything if type(each) is types.MethodType}
    for each in everything:
        if type(each) is types.FunctionType and _is_users(each):
            yield each, bound.get(each)
        elif contents.is_copied(each):
            yield from ((method, each) for method in _methods(each))


def _in_reach(instance: Any, contents: Contents) -> list[Any]:
    is_layer = keras_copies.is_a(instance, "Layer")
    return keras_models.layers_of(instance if is_layer else contents.model)


def _is_users(definition: Any) -> bool:
    return str(definition.__module__).split(".")[0] not in _LIBRARIES


def _methods(instance: Any) -> Iterator[types.FunctionType]:
    for kind in filter(_is_users, type(instance).__mro__):
        for name, member in vars(kind).items():
            member = getattr(member, "fget", getattr(member, "python_function", member))
            member = inspect.unwrap(member) if type(member) is types.FunctionType else None
            if name != "__init__" and type(member) is types.FunctionType:
                yield member


def _read_by(function: types.FunctionType, contents: Contents, instance: Any) -> Iterator[Any]:
    """Follows each chain such as `self.tower.items.embeddings` through the objects themselves."""
    code, outer = function.__code__, keras_copies.cells_of(function)
    defaults = function.__defaults__ or ()
    own = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults)))
    if instance is not None and code.co_argcount:
        own[code.co_varnames[0]] = instance
    for part in keras_copies.codes_of(code):
        value: Any = _UNKNOWN
        for instruction in dis.get_instructions(part):
            kind, name = instruction.opname, instruction.argval
            if kind in ("LOAD_ATTR", "LOAD_METHOD"):
                if keras_models.is_stock_embedding(value) and name in (*_MATRIX, *_WEIGHTS):
                    yield value
                elif value is _UNKNOWN and name in _MATRIX:  # It may be any that is in reach.
                    yield from _in_reach(instance, contents)
                value = _attribute(value, name)
            elif "LOAD_FAST" in kind or kind in ("LOAD_DEREF", "LOAD_GLOBAL"):
                name = name[-1] if isinstance(name, tuple) else name
                scope = function.__globals__ if kind == "LOAD_GLOBAL" else {**outer, **own}
                value = scope.get(name, _UNKNOWN)
                is_outer = kind == "LOAD_GLOBAL" or name not in own
                if instance is not None and is_outer and contents.is_variable_or_part(value):
                    raise ValueError(
                        f"The model cannot be converted, as {function.__qualname__} uses '{name}' "
                        "from outside its class, and a copy would go on using the original. Reach "
                        "it through an attribute of self."
                    )
            elif kind != "EXTENDED_ARG":
                value = _UNKNOWN


def _attribute(value: Any, name: str) -> Any:
    """A property is not run."""
    found = _UNKNOWN if value is _UNKNOWN else inspect.getattr_static(value, name, _UNKNOWN)
    return _UNKNOWN if isinstance(found, property) else found
