"""Brings tables along in TensorFlow's warm starts, which by default take trainable variables only."""

from __future__ import annotations

import os
import re
from typing import NamedTuple, Sequence

from mx_rec import mode
from mx_rec.compat import graphs, tf, warm_starts
from mx_rec.log import logger
from mx_rec.native import checkpoint_ops, engine, ops
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.graph_model import GraphModel
from mx_rec.v1.model.table import Table
from mx_rec.v1.saving import restoring, warm_requests
from mx_rec.v1.saving.warm_requests import Request


class Saved(NamedTuple):
    """A table to start from. Rec SDK's files tell the last three only once they are read."""

    prefix: str
    manifest: bytes
    dim: int | None = None
    size: int | None = None
    has_slots: bool = True


class _Followed(warm_starts.Settings):
    """An Estimator's settings less the tables. It keeps those that the program gave."""

    given: warm_starts.Settings
    is_accounted_for = False  # They were applied, or the user was told why not.


def find(prefix: str, name: str) -> Saved | None:
    reader, entry = tf.train.load_checkpoint(prefix), checkpoint_ops.entry_name(name)
    if not reader.has_tensor(entry):
        manifest = engine.rec_sdk_entry(os.fsencode(prefix), name)
        return Saved(prefix, manifest) if manifest else None
    manifest = bytes(reader.get_tensor(entry).tobytes())
    facts = engine.describe_checkpoint(os.fsencode(prefix), manifest)
    return facts and Saved(prefix, manifest, facts["dim"], facts["size"], bool(facts["slots"]))


def follow_estimator(table: Table) -> None:
    """Called for each new table. The Estimator is left to warm-start the dense variables only."""
    estimator = warm_starts.running_estimator()
    if estimator is None:
        return
    before = estimator.settings
    given = getattr(before, "given", before)
    followed = _Followed(
        *warm_requests.settings_without(given, graph_model.of(table.graph).tables.values())
    )
    followed.given, followed.is_accounted_for = given, getattr(before, "is_accounted_for", False)
    estimator.settings = followed
    if estimator.has_checkpoint_path:
        return
    own = tf.train.latest_checkpoint(estimator.model_dir)
    if not own:
        start(table, warm_requests.requests_in(given))
    elif not followed.is_accounted_for:
        logger.warning(
            "warm_start_from is not used: the model resumes from '%s'. To start afresh, give it an "
            "empty model_dir.",
            own,
        )
    followed.is_accounted_for = True


def follow_call(model: GraphModel) -> list[tf.Variable]:
    """Called whenever a `tf.train.warm_start` may be choosing its variables.

    It gives the tables that a pattern must find among the trainable variables. They are the renamed
    ones, since TensorFlow refuses a new name that it has not used itself.
    """
    settings = warm_starts.call_in_progress()
    if settings is None:
        return []
    (request,) = warm_requests.requests_in(settings)
    if request.is_dense:
        return []
    _note(model, request)
    tables = list(model.tables.values())
    if not isinstance(request.chosen, str):
        _prepare_for_tensorflow(request, tables)
        return []
    renamed = [table for table in tables if request.renames_table(table)]
    _prepare_for_tensorflow(request, renamed)
    for table in tables:
        is_wanted = table.config.is_save and request.matches(table)
        if is_wanted and table not in renamed and not table.checkpoint.is_warm_started:
            _follow_pattern(table, request)
    return [table.variable for table in renamed]


def _follow_pattern(table: Table, request: Request) -> None:
    saved = find(request.prefix(), table.table_name)
    if request.chosen == ".*":  # TensorFlow's default, which it says is for trainable variables.
        if saved is not None:
            _warn_of_left_out(table, saved.prefix)
    elif saved is None:
        _warn_of_empty(table, request)
    else:
        _start_from(table, saved)


def _prepare_for_tensorflow(request: Request, tables: Sequence[Table]) -> None:
    """It takes the tables of a list itself, as variables with the names of their entries."""
    sources: dict[str, str] = {}
    for table in tables:
        is_listed = any(each is table.variable for each in request.chosen or ())
        if not request.matches(table) and not is_listed:
            continue
        if request.patterns and not any(re.match(p, table.variable.name) for p in request.patterns):
            if not table.checkpoint.is_warm_started:
                start(table, [request])  # It is matched by a name that TensorFlow does not try.
            continue
        name, there = table.table_name, request.name_there(table)
        if request.renames_table(table):
            renames: dict[str, str] = request.renames  # type: ignore
            renames.pop(name, None)
            renames[table.variable.name] = checkpoint_ops.entry_name(there)
        saved = find(request.prefix(), there)
        if saved is None and table.config.is_save:
            raise ValueError(f"{_lacks(table, request)} {_remedy(table)}")
        is_shared = sources.setdefault(there, name) != name and tf.VERSION.startswith("1.")
        if is_shared or (saved is not None and saved.dim is None):
            raise ValueError(
                f"tf.train.warm_start cannot fill table '{name}' from '{there}' of "
                f"'{request.prefix()}', which {'another table takes' if is_shared else 'Rec SDK wrote'}"
                f". Leave it out of the list, and use WarmStartHook({{'{name}': ...}})."
            )
        if saved is not None:
            warn_if_empty(table, saved)


def start(table: Table, requests: Sequence[Request]) -> None:
    """From the last request that matches the table and has it."""
    for request in requests:
        _note(graph_model.of(table.graph), request)
    matching = [request for request in reversed(requests) if request.matches(table)]
    for request in matching:
        is_named = not isinstance(request.chosen, str)
        saved = find(request.prefix(), request.name_there(table))
        if saved is not None and (table.config.is_save or is_named):
            _start_from(table, saved)
            return
        if saved is not None:
            _say(table, f"Table '{table.table_name}' has is_save=False, and is not warm-started.")
        elif request.name_there(table) != table.table_name:
            fail_at_start(table, f"{_lacks(table, request)} Correct var_name_to_prev_var_name.")
            return
    if not matching or not table.config.is_save:
        return
    if mode.follows_rec_sdk(
        "A warm start fails if it matches a table that its checkpoint lacks, unless a WarmStartHook "
        "names that table. Rec SDK starts it empty."
    ):
        _warn_of_empty(table, matching[0])
    else:
        fail_at_start(table, f"{_lacks(table, matching[0])} {_remedy(table)}")


def _start_from(table: Table, saved: Saved) -> None:
    with_slots = saved.has_slots and mode.follows_rec_sdk(
        "A warm start leaves a table's optimizer slots behind, unless a WarmStartHook's Source has "
        "with_slots=True. Rec SDK brings them along."
    )
    logger.info("Table '%s' starts from '%s'.", table.table_name, saved.prefix)
    warn_if_empty(table, saved)
    restoring.start_from(table, saved.prefix, saved.manifest, with_slots)


def _lacks(table: Table, request: Request) -> str:
    name = request.name_there(table)
    return f"The warm start is from '{request.prefix()}', which has no table '{name}'."


def _remedy(table: Table) -> str:
    return (
        f"Add WarmStartHook({{'{table.table_name}': ...}}) with where it starts from, or with None to "
        "start it empty."
    )


def _note(model: GraphModel, request: Request) -> None:
    for pattern in request.patterns:
        model.warm_start_patterns[pattern] = os.fsdecode(request.checkpoint)


def _say(table: Table, warning: str) -> None:
    graph_model.of(table.graph).warn_once(warning)


def _warn_of_empty(table: Table, request: Request) -> None:
    _say(table, f"{_lacks(table, request)} So table '{table.table_name}' starts empty.")


def warn_if_empty(table: Table, saved: Saved) -> None:
    if saved.size == 0:
        _say(
            table, f"Table '{table.table_name}' starts from '{saved.prefix}', where it has no rows."
        )


def _warn_of_left_out(table: Table, prefix: str) -> None:
    _say(
        table,
        f"Dense variables start from '{prefix}', but its table '{table.table_name}' was not asked for, "
        "and starts empty. Name it in vars_to_warm_start, or in a WarmStartHook that comes before "
        "GraphModifierHook.",
    )


def warn_of_left_out(model: GraphModel) -> None:
    """Of tables that a warm start passed over, and of its patterns that took nothing."""
    tables, graph = list(model.tables.values()), model.graph
    variables = graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
    for pattern, checkpoint in model.warm_start_patterns.items():
        takes_table = any(warm_requests.matches(pattern, table) for table in tables)
        if not takes_table and not any(re.match(pattern, variable.name) for variable in variables):
            model.warn_once(
                f"The warm start from '{checkpoint}' takes nothing for {pattern!r}, which matches the "
                f"start of no variable's name, and no table's. The tables are {list(model.tables)}."
            )
    cold = [
        table for table in tables if table.config.is_save and not table.checkpoint.is_warm_started
    ]
    dense = graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES) if cold else []
    for prefix in sorted(set(filter(None, map(warm_starts.source_of, dense)))):
        for table in cold:
            if find(prefix, table.table_name) is not None:
                _warn_of_left_out(table, prefix)


def withdraw(table: Table) -> None:
    """The table's initializer only empties it again."""
    graphs.set_control_inputs(table.variable.initializer, [table.checkpoint.emptied])
    table.checkpoint.is_warm_started = False


def fail_at_start(table: Table, message: str) -> None:
    """Only if it is initialized: a restore needs nothing from a warm start."""
    with table.on_host():
        graphs.add_control_input(table.variable.initializer, ops.fail(message))
    table.checkpoint.is_warm_started = True
