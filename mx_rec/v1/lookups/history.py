"""Admission and eviction: a table's thresholds, and the timestamps that its steps get."""

from __future__ import annotations

from mx_rec import mode
from mx_rec.compat import graphs, tf
from mx_rec.config.history import HistoryRule
from mx_rec.config.table import OFF
from mx_rec.constants.constants import ASCEND_TIMESTAMP
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.log import logger
from mx_rec.native import ops
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.graph_model import GraphModel
from mx_rec.v1.model.group import Group
from mx_rec.v1.model.table import Table


def adopt(table: Table, rule: HistoryRule, keys: tf.Tensor, is_train: bool) -> None:
    """An evaluation lookup may leave the rule out, since it neither counts nor admits."""
    access, eviction = rule.access_threshold, rule.eviction_threshold
    if not is_train and access == eviction == OFF:
        return
    if eviction == 0 and mode.follows_rec_sdk(
        "An eviction_threshold of 0 turns eviction off in Rec SDK. Here it evicts every key."
    ):
        eviction = OFF
    model, is_first = graph_model.of(table.graph), not table.has_thresholds
    earlier = table.config.access_threshold, table.config.eviction_threshold
    if not is_first and earlier != (access, eviction):
        raise ValueError(
            f"The lookups of table '{table.table_name}' disagree on admission and eviction: its "
            f"access_threshold and eviction_threshold are {earlier} and {(access, eviction)}. Give "
            "every lookup the same two."
        )
    if access != OFF and table.config.combines_counts:
        _check_counted_alike(model, table)
    model.configure(
        table, "set thresholds on", access_threshold=access, eviction_threshold=eviction
    )
    table.has_thresholds = True
    if is_train and table.config.keeps_history:
        _set_coefficient(model, table, keys, rule.faae_coefficient)
    for change in model.thresholds_for_all if is_first else ():
        model.rewire(table, "set thresholds on")
        _add_to_change(table, change)


def _check_counted_alike(model: GraphModel, table: Table) -> None:
    """A replica sees every rank's keys, and a shard only those that it owns."""
    for other in model.tables.values() if get_rank_size() > 1 else ():
        is_counted = other.config.combines_counts and other.config.access_threshold != OFF
        if is_counted and other.config.replicated != table.config.replicated:
            raise ValueError(
                f"With USE_COMBINE_FAAE, tables '{other.table_name}' and '{table.table_name}' count "
                "their keys together, and only one of them has is_dp. Give it to both or to neither."
            )


def _set_coefficient(model: GraphModel, table: Table, keys: tf.Tensor, coefficient: int) -> None:
    """The engine applies one that all lookups have. Different ones are a batch's `count_weights`."""
    known = table.count_weights
    common = coefficient if set(known.values()) <= {coefficient} else 1
    if table.is_lowered and common != table.config.count_per_occurrence:
        raise ValueError(
            f"Table '{table.table_name}' got a lookup with another faae_coefficient after its swap "
            "was built. Build all its training lookups before the rewrite."
        )
    model.configure(table, "set faae_coefficient on", count_per_occurrence=common)
    known[keys] = coefficient


def set_thresholds(model: GraphModel, threshold: tf.Tensor) -> tf.Tensor:
    """`threshold`, once every table that counts its keys has it, those given a rule later too."""
    result = tf.identity(threshold, name="set_thresholds")
    model.thresholds_for_all.append(result)
    for table in model.tables.values():
        _add_to_change(table, result)
    if not result.op.control_inputs:
        logger.warning("set_threshold is for all tables, and so far none has an access_threshold.")
    return result


def _add_to_change(table: Table, change: tf.Tensor) -> None:
    if table.config.access_threshold != OFF:
        with table.backend.host_scope():
            done = ops.set_threshold(table.handle, change.op.inputs[0])
        graphs.add_control_input(change.op, done.op)


def timestamps_for(group: Group) -> list[tf.Tensor]:
    """The registered timestamps that belong to a training group's batch."""
    table = group.table
    if table.config.eviction_threshold == OFF:
        return []
    model = graph_model.of(table.graph)
    registered = table.graph.get_collection(ASCEND_TIMESTAMP)
    for time in registered:
        if not isinstance(time, tf.Tensor) or not (time.dtype.is_integer or time.dtype.is_floating):
            raise TypeError(f"ASCEND_TIMESTAMP must hold tensors of numbers, not {time!r}.")
    own = [time for time in registered if model.sources.of(time) & group.sources]
    if own:
        return own
    trained = {source for other in model.groups if other.is_train for source in other.sources}
    only_read = {source for other in model.groups for source in other.sources} - trained
    others = [time for time in registered if not model.sources.of(time) & only_read]
    if len({model.sources.of(time) for time in others}) != 1:
        raise ValueError(
            f"Table '{table.table_name}' has an eviction_threshold, and {len(others)} timestamps "
            "could belong to its batch. Register one: "
            "tf.add_to_collection(ASCEND_TIMESTAMP, batch['timestamp'])."
        )
    return others


def as_one_tensor(timestamps: list[tf.Tensor]) -> tf.Tensor:
    if not timestamps:
        return ops.empty(tf.int64)
    return tf.concat([tf.reshape(tf.cast(time, tf.int64), [-1]) for time in timestamps], 0)
