"""Notices TensorFlow's ways to save or warm-start a model that would pass over its tables."""

from __future__ import annotations

from mx_rec.compat import callers, savers, tf
from mx_rec.log import logger
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.graph_model import GraphModel
from mx_rec.v1.model.table import Table
from mx_rec.v1.saving import warm_requests, warm_start


def watch(table: Table) -> None:
    """Called for each new table."""
    model = graph_model.of(table.graph)
    table.variable.on_listed = lambda: warm_start.follow_call(model)
    if len(model.tables) == 1:
        callers.watch_trainable_variables(table.graph, lambda: _on_read(model))
        _warn_of_earlier_saver(table)
    elif model.saved_tables:
        _warn_of_earlier_saver(table)
    warm_start.follow_estimator(table)


def _on_read(model: GraphModel) -> list[tf.Variable]:
    listed = savers.listed_by_new_saver()
    if listed is None:
        return warm_start.follow_call(model)
    _check_saver(model, listed)
    return []


def _check_saver(model: GraphModel, listed: dict[str, str]) -> None:
    tables = {name: table for name, table in model.tables.items() if table.config.is_save}
    has = {name for name, table in tables.items() if table.variable.name in listed}
    model.saved_tables |= has
    for name in sorted(has):
        variable = tables[name].variable
        if listed[variable.name] not in (*warm_requests.names_of(tables[name]), variable.op.name):
            logger.warning(
                "A Saver saves and restores table '%s' under that name, and not as '%s'. To fill it "
                "from a table of another name, use a warm start.",
                name,
                listed[variable.name],
            )
    # One of some variables is no surprise beside one that has the tables.
    trainable = model.graph.get_collection_ref(tf.GraphKeys.TRAINABLE_VARIABLES)[:]
    has_model = trainable and all(
        variable.name.rpartition(":")[0] in listed for variable in trainable
    )
    lacking = (
        set(tables) - (has if has_model else model.saved_tables) - model.tables_reported_unsaved
    )
    model.tables_reported_unsaved |= lacking
    if lacking:
        logger.warning(
            "A Saver's var_list leaves out %s, whose rows it will neither save nor restore. A table is "
            "not among the trainable variables: add its `variable` to the list, unless another Saver "
            "has it.",
            ", ".join(f"table '{name}'" for name in sorted(lacking)),
        )


def _warn_of_earlier_saver(table: Table) -> None:
    saves = {op for op in table.graph.get_operations() if op.type == "SaveV2"}
    if table.config.is_save and saves - graph_model.of(table.graph).replaced_saves:
        logger.warning(
            "A Saver was built before table '%s', and will neither save nor restore its rows. Build "
            "the Saver after create_table.",
            table.table_name,
        )
