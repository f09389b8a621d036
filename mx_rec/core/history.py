"""Admission and eviction: a table's thresholds, and the timestamps that its steps get."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

from mx_rec.compat import tf
from mx_rec.constants.constants import ASCEND_TIMESTAMP
from mx_rec.core import arguments
from mx_rec.core.group import Group
from mx_rec.core.options import OFF
from mx_rec.core.table import Table
from mx_rec.native import ops

_FIELDS = ("access_threshold", "eviction_threshold", "faae_coefficient")


@dataclass(frozen=True)
class HistoryRule:
    access_threshold: int = OFF
    eviction_threshold: int = OFF
    faae_coefficient: int = 1


def parse(of: str, config: Any) -> HistoryRule:
    if config is None:
        return HistoryRule()
    if not isinstance(config, Mapping) or not set(config) <= set(_FIELDS):
        raise ValueError(
            f"access_and_evict_config {of} must be a dict with some of {_FIELDS}, not {config!r}."
        )
    given = {
        name: arguments.integer(f"{name} {of}", value, 1 if name == "faae_coefficient" else OFF)
        for name, value in config.items()
        if value is not None
    }
    return HistoryRule(**given)


def adopt(table: Table, rule: HistoryRule, is_train: bool) -> None:
    """An evaluation lookup may leave the rule out, since it neither counts nor admits."""
    if not is_train and rule == HistoryRule():
        return
    if table.history_rule not in (None, rule):
        raise ValueError(
            f"The lookups of table '{table.table_name}' disagree on admission and eviction: "
            f"{table.history_rule} and {rule}. Give them one access_and_evict_config."
        )
    table.change_options(
        "set thresholds on",
        access_threshold=rule.access_threshold,
        eviction_threshold=rule.eviction_threshold,
        count_per_occurrence=rule.faae_coefficient,
    )
    table.history_rule = rule


def timestamps_for(group: Group) -> list[tf.Tensor]:
    """The registered timestamps that belong to a training group's batch."""
    table = group.table
    if table.options.eviction_threshold == OFF:
        return []
    state = table.state
    registered = table.graph.get_collection(ASCEND_TIMESTAMP)
    for time in registered:
        if not isinstance(time, tf.Tensor) or not (time.dtype.is_integer or time.dtype.is_floating):
            raise TypeError(f"ASCEND_TIMESTAMP must hold tensors of numbers, not {time!r}.")
    own = [time for time in registered if state.sources.of(time) & group.sources]
    if own:
        return own
    trained = {source for other in state.groups if other.is_train for source in other.sources}
    only_read = {source for other in state.groups for source in other.sources} - trained
    others = [time for time in registered if not state.sources.of(time) & only_read]
    if len({state.sources.of(time) for time in others}) != 1:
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
