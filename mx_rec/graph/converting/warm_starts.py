"""The warm start of a variable, which its table takes over."""

from __future__ import annotations

import re
from typing import Mapping, NamedTuple

import numpy as np

from mx_rec.compat import built_models, tf
from mx_rec.compat.warm_starts import Settings
from mx_rec.graph.converting.candidates import Candidate
from mx_rec.graph.converting.uses import Stays, Uses, behind, described
from mx_rec.graph.walk import Op
from mx_rec.v1.saving import warm_requests


class WarmStart(NamedTuple):
    prefix: str
    tensors: Mapping[Op, str]  # The names there of the variable, and of the slots that come along.


def of(candidate: Candidate, settings: Settings | None) -> WarmStart | None:
    """`settings` are those that an Estimator is yet to apply. Raises `Stays`."""
    sources = {}
    for uses in candidate.fields:
        source = (settings and _asked_for(uses.variable, settings)) or _applied(uses)
        if source:
            sources[uses.variable.op] = source
    if not sources:
        return None
    prefixes = {prefix for prefix, _ in sources.values()}
    if len(prefixes) > 1 or candidate.variable.op not in sources:
        raise Stays("has a slot that is warm-started from another checkpoint than itself")
    return WarmStart(prefixes.pop(), {op: name for op, (_, name) in sources.items()})


def _applied(uses: Uses) -> tuple[str, str] | None:
    """By `init_from_checkpoint` or `warm_start`, which give a variable another initializer."""
    op = getattr(uses.variable.initializer, "op", uses.variable.initializer)
    if op is uses.initializer:
        return None
    read = behind(op.inputs[1]) if op in uses.restores else None
    values = [None] if read is None else [tf.get_static_value(t) for t in list(read.inputs)[:2]]
    if any(value is None for value in values):
        raise Stays(f"is initialized by {described(op)}, which a table cannot follow")
    prefix, name = (tf.compat.as_str(np.array(value, object).item()) for value in values)
    return prefix, name


def _asked_for(variable: tf.Variable, settings: Settings) -> tuple[str, str] | None:
    name = built_models.saved_as(variable).name
    if name in (settings.var_name_to_vocab_info or ()):
        raise Stays("is warm-started through a vocabulary, which reorders its rows")
    trainable = variable.graph.get_collection_ref(tf.GraphKeys.TRAINABLE_VARIABLES)[:]
    for request in reversed(warm_requests.requests_in(settings)):
        is_in_scope = not isinstance(request.chosen, str) or any(v is variable for v in trainable)
        if is_in_scope and any(re.match(pattern, variable.name) for pattern in request.patterns):
            return request.prefix(), request.renames.get(name, name)
    return None
