"""The manual mode: how keys that were prepared by hand ride in the batch, and reach their lookups."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from mx_rec.compat import graphs, tf
from mx_rec.config.history import HistoryRule
from mx_rec.constants.constants import ASCEND_TIMESTAMP
from mx_rec.embedding.batch import weighted
from mx_rec.native import ops
from mx_rec.v1.lookups.feature_spec import FeatureSpec
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.group import Group, ManualKeys
from mx_rec.v1.model.table import Table

_PREFIX = "mx_rec/"
TIMESTAMP_ENTRY = _PREFIX + "timestamp"


def feature_of(batch: Any, index_key: str | int, what: object) -> Any:
    """`batch[index_key]`, where `batch` may also be a (features, labels) pair."""
    for container in (batch, *_dicts_in(batch)):
        try:
            return container[index_key]
        except (KeyError, IndexError, TypeError):
            continue
    known = [key for features in _dicts_in(batch) for key in features]
    raise KeyError(f"The batch has no {index_key!r}, which {what} needs. It has {known}.")


def entries_for(
    table_name: str, features: Mapping[Any, tf.Tensor], is_train: bool
) -> dict[str, tf.Tensor]:
    """What to add to a batch for one table's features, which are named by their places in it."""
    keys = [tf.cast(feature, tf.int64) for feature in features.values()]
    hinted = graph_model.of().table_id(table_name) if is_train else 0
    (result,) = ops.deduplicate([ops.KeysToDeduplicate(keys, True, read_ahead_table_id=hinted)])
    start = f"{_PREFIX}{table_name}/"
    entries = {start + "unique": result.unique, start + "counts": result.counts}
    entries.update({f"{start}positions/{at}": p for at, p in zip(features, result.inverse_indices)})
    return entries


def resolve(
    table: Table, spec: FeatureSpec, batch: Any, rule: HistoryRule
) -> tuple[Any, HistoryRule]:
    """The ids and the thresholds that a FeatureSpec stands for."""
    if batch is None:
        raise ValueError(f"A lookup of {spec} needs batch=, to take its keys from.")
    if spec.is_timestamp or spec.table_name != table.table_name:
        raise ValueError(
            f"{spec} is not a feature of table '{table.table_name}'. Set its table_name to that."
        )
    if HistoryRule() not in (rule, spec.rule) and rule != spec.rule:
        raise ValueError(f"{spec} and access_and_evict_config disagree: {spec.rule} and {rule}.")
    return feature_of(batch, spec.index_key, spec), spec.rule if rule == HistoryRule() else rule


def keys_in(batch: Any, table: Table, ids: Any) -> ManualKeys | None:
    """Finds what was prepared for `ids`, and registers the batch's timestamp."""
    start = f"{_PREFIX}{table.table_name}/"
    for entries in _dicts_in(batch):
        time = entries.get(TIMESTAMP_ENTRY)
        registered = table.graph.get_collection(ASCEND_TIMESTAMP)
        if time is not None and not any(time is other for other in registered):
            table.graph.add_to_collection(ASCEND_TIMESTAMP, time)
        covered = [key for key in entries if str(key).startswith(start + "positions/")]
        places = [*entries.items(), *enumerate(batch if isinstance(batch, (tuple, list)) else ())]
        for place, feature in places:
            inverse_indices = entries.get(f"{start}positions/{place}")
            if feature is ids and inverse_indices is not None:
                unique, counts = entries[start + "unique"], entries[start + "counts"]
                return ManualKeys(unique, counts, inverse_indices, len(covered))
    return None


def is_prepared(group: Group) -> bool:
    """Whether keys were prepared by hand for exactly the features that this group looks up.

    With a feature more, its keys would be counted and admitted though nothing looked them up.
    """
    parts = [lookup.manual_keys for lookup in group.lookups if lookup.manual_keys is not None]
    if len(parts) != len(group.lookups) or any(
        part.unique is not parts[0].unique for part in parts
    ):
        return False
    return len({part.inverse_indices.name for part in parts}) == parts[0].features


def keys_for(group: Group) -> ops.Deduplicated | None:
    if not is_prepared(group):
        return None
    parts = [lookup.manual_keys for lookup in group.lookups if lookup.manual_keys is not None]
    unique = parts[0].unique
    message = (
        f"The keys of table '{group.table.table_name}' changed after get_asc_insert_func prepared "
        "them. Make it the dataset's last map, after batching."
    )
    with graphs.top_level(group.table.graph), group.table.backend.host_scope():
        checks = [
            tf.Assert(_same(tf.gather(unique, part.inverse_indices), lookup.keys), [message])
            for part, lookup in zip(parts, group.lookups)
        ]
        with tf.control_dependencies(checks):
            unique = tf.identity(unique)
        keys = ops.Deduplicated(unique, parts[0].counts, [p.inverse_indices for p in parts])
        # The prepared counts take each feature once, and each of its lookups counts.
        return weighted(keys, [1] * len(parts)) if len(parts) > parts[0].features else keys


def _same(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.equal(tf.reshape(left, [-1]), tf.reshape(right, [-1])))


def _dicts_in(batch: Any) -> Sequence[Mapping[Any, Any]]:
    parts = batch if isinstance(batch, (tuple, list)) else [batch]
    return [part for part in parts if isinstance(part, Mapping)]
