"""Checks of users' arguments. `what` names the argument, and its table if it has one."""

from __future__ import annotations

import math
import numbers
import os
import re
from typing import Any, Mapping, Sequence

import numpy as np

from mx_rec import mode
from mx_rec.environment import FLAG_WORDS
from mx_rec.log import logger

INT64_MAX = 2**63 - 1
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)

_reported: set[tuple[str, str]] = set()


def integer(what: str, value: Any, least: int, most: int = INT64_MAX) -> int:
    """Also takes a whole number written as `1e6`, unless a float is too coarse to hold it."""
    is_float = isinstance(value, (float, np.floating))
    if is_float and float(value).is_integer() and abs(float(value)) <= 2**53:
        value = int(value)
    if isinstance(value, (bool, np.bool_)) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an integer, not {value!r}.")
    if not least <= int(value) <= most:
        limits = (
            f"at least {least}"
            if value < least and most == INT64_MAX
            else f"from {least} to {most}"
        )
        raise ValueError(f"{what} must be {limits}, not {value}.")
    return int(value)


def number(what: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if isinstance(value, (bool, np.bool_)) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r}.")
    if not abs(float(value)) <= _LARGEST_FLOAT32:
        raise ValueError(f"{what} must be a finite float32, not {value}.")
    if not least <= float(value) <= most:
        raise ValueError(f"{what} must be from {least} to {most}, not {value}.")
    return float(value)


def positive(what: str, value: Any) -> float:
    if number(what, value) <= 0:
        raise ValueError(f"{what} must be above zero, not {value}.")
    return float(value)


def flag(what: str, value: Any) -> bool:
    """Also takes 0, 1, "true" and "false", which programs get from their command lines."""
    if isinstance(value, str) and value.strip().lower() in FLAG_WORDS:
        return FLAG_WORDS[value.strip().lower()]
    if not isinstance(value, (numbers.Integral, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{what} must be True or False, not {value!r}.")
    return bool(value)


def choice(what: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def dtype_name(dtype: Any) -> Any:
    """Of a dtype of TensorFlow's or NumPy's. Anything else, a name too, is given back."""
    return getattr(dtype, "__name__", None) or getattr(dtype, "name", dtype)


def device(what: str, value: Any) -> str:
    """Takes "GPU:1", "/gpu:1" or "/device:GPU:1", and gives the last."""
    match = isinstance(value, str) and re.fullmatch(
        r"/?(?:device:)?([A-Za-z_]+):([0-9]{1,4})", value
    )
    if not match:
        raise ValueError(f"{what} must name a device of this process, like 'GPU:1', not {value!r}.")
    return f"/device:{match[1].upper()}:{int(match[2])}"


def without_meaning(function: str, given: Mapping[str, bool]) -> None:
    """Logs, once, each of Rec SDK's arguments that was given and has no effect here."""
    for name, was_given in given.items():
        if was_given and (function, name) not in _reported:
            _reported.add((function, name))
            logger.info(
                "%s(%s=...) is accepted for Rec SDK programs, and has no effect.", function, name
            )


def unknown(function: str, given: Mapping[str, Any]) -> None:
    """For the calls in which Rec SDK passes over a keyword that it does not know."""
    for name in given:
        if not mode.is_rec_sdk():
            raise TypeError(
                f"{function}() got an unexpected keyword argument {name!r}. Check its spelling. Rec "
                "SDK passes over such arguments, and so does a program started with `mx-rec run`."
            )
        if (function, name) not in _reported:
            _reported.add((function, name))
            logger.warning("%s has no argument %r, so that is passed over.", function, name)


def directory(what: str, path: Any) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)) or not os.fspath(path):
        raise TypeError(f"{what} must be the path of a directory, not {path!r}.")
    return os.path.expanduser(os.fsdecode(path))
