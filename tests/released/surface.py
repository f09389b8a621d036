"""Describes what programs can call: import paths, parameters, the command's flags, and the ops."""

import argparse
import enum
import importlib
import inspect

import tensorflow.compat.v1 as tf

from mx_rec.compat import functions


def find(path):
    """`module:name.attribute`"""
    module, names = path.split(":")
    found = importlib.import_module(module)
    for name in names.split("."):
        found = getattr(found, name)
    return found


def parameters(call):
    """Each one's name and kind, and its default if it has one."""
    described = []
    for parameter in inspect.signature(call).parameters.values():
        default = [] if parameter.default is parameter.empty else [repr(parameter.default)]
        described.append([parameter.name, parameter.kind.name, *default])
    return described


def calls(paths):
    """For each path, and each public member of a class: its parameters, or None if it is no call."""
    described = {}
    for path in paths:
        found = find(path)
        is_class = inspect.isclass(found) and not issubclass(found, (enum.Enum, Exception))
        is_own = getattr(found, "__module__", "").startswith(("mx_rec", "rec_sdk_common"))
        is_call = is_own and (is_class or inspect.isroutine(found))
        described[path] = parameters(found) if is_call else None
        if is_class:
            described.update(calls(f"{path}.{name}" for name in _members(found)))
    return described


def _members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith(("mx_rec", "rec_sdk_common"))]
    return sorted({name for base in own for name in vars(base) if not name.startswith("_")})


def flags(parser, command="mx-rec"):
    """For each command: its positional arguments in order, and each flag's choices."""
    described = {command: {"positional": [], "flags": {}}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                described.update(flags(inner, f"{command} {name}"))
        elif action.option_strings:
            choices = sorted(action.choices or [])
            described[command]["flags"].update(dict.fromkeys(action.option_strings, choices))
        else:
            described[command]["positional"].append(action.nargs)
    return described


def op_signature(name):
    definition = functions.op_def(tf.get_default_graph(), name)
    return [
        [[each.name, each.type, each.number_attr] for each in arguments]
        for arguments in (definition.input_arg, definition.output_arg)
    ]
