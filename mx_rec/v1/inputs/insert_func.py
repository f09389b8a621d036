"""`get_asc_insert_func`: the prepare stage, for a program to map over its own dataset."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.embedding import keys
from mx_rec.v1.lookups import manual
from mx_rec.v1.lookups.feature_spec import FeatureSpec
from mx_rec.v1.model import graph_model

__all__ = ["FeatureSpec", "get_asc_insert_func"]


def get_asc_insert_func(
    tgt_key_specs: FeatureSpec | Sequence[FeatureSpec] | None = None,
    args_index_list: Sequence[int] | None = None,
    table_names: Sequence[str] | None = None,
    is_training: bool = True,
    dump_graph: bool = False,
    **unknown: Any,
) -> Callable[..., Any]:
    """Makes a function for `dataset.map` that deduplicates each table's keys ahead of the step.

    Nothing may change the keys after it, which each step checks. If the model looks up other features
    than were prepared, the step prepares them itself.

    Args:
        tgt_key_specs: One or more `FeatureSpec`s. The keys must be dense tensors of integers.
        args_index_list, table_names: In place of specs: positions in the batch, and a table for each.
        is_training: The dataset's mode. Both modes give one structure, so one iterator can serve them.
        dump_graph: Writes the function's graph to `export_graph/pipeline_graph.pbtxt`.
        **unknown: Refused, except in Rec SDK mode.

    Returns:
        The function. It adds entries named `mx_rec/…` to the batch's dict of features, or appends a
        dict to a batch that has none. Pass that batch to `sparse_lookup`.

    Raises:
        TypeError: `tgt_key_specs` holds something else.
        ValueError: Both ways to name the keys are given, or neither, or lists of different lengths.

    Example:
        >>> spec = FeatureSpec("item", table_name="items")
        >>> dataset = tf.data.Dataset.from_tensors({"item": [7, 8, 7]}).map(get_asc_insert_func([spec]))
        >>> batch = tf.data.make_one_shot_iterator(dataset.prefetch(10)).get_next()
        >>> table = create_table(tf.int64, 4, "items", tf.ones_initializer(), device_vocabulary_size=8)
        >>> sparse_lookup(table, spec, batch=batch).shape.as_list()
        [3, 4]
    """
    arguments.unknown("get_asc_insert_func", unknown)
    specs = _specs(tgt_key_specs, args_index_list, table_names)
    # Both modes give one structure, so that one iterator can serve them.
    is_training = arguments.flag("is_training", is_training)
    dump_graph = arguments.flag("dump_graph", dump_graph)

    def insert(*args: Any) -> Any:
        batch = args[0] if len(args) == 1 and _is_nested(args[0]) else args
        entries = _entries(specs, batch, is_training)
        graph_model.of().inputs.mapped_modes.add(is_training)
        if dump_graph:
            graph = tf.get_default_graph().as_graph_def()
            tf.io.write_graph(graph, "export_graph", "pipeline_graph.pbtxt")
        if not isinstance(args[0], Mapping):
            return (*args, entries)
        features = {**args[0], **entries}
        return features if len(args) == 1 else (features, *args[1:])

    return tf.autograph.experimental.do_not_convert(insert)


def _is_nested(value: Any) -> bool:
    return isinstance(value, (Mapping, tuple, list))


def _specs(
    specs: Any, indexes: Sequence[int] | None, names: Sequence[str] | None
) -> list[FeatureSpec]:
    if specs is not None and indexes is None and names is None:
        listed = list(specs) if isinstance(specs, (list, tuple)) else [specs]
        if not listed or not all(isinstance(spec, FeatureSpec) for spec in listed):
            raise TypeError(f"tgt_key_specs must be one or more FeatureSpecs, not {specs!r}.")
        return listed
    if specs is not None or not indexes or not names or len(indexes) != len(names):
        raise ValueError(
            "get_asc_insert_func takes either tgt_key_specs, or args_index_list and as many "
            "table_names."
        )
    return [
        FeatureSpec(name, index_key=arguments.integer("Each of args_index_list", index, 0))
        for index, name in zip(indexes, names)
    ]


def _entries(specs: Sequence[FeatureSpec], batch: Any, is_train: bool) -> dict[str, tf.Tensor]:
    entries = {}
    by_table: dict[str, dict[Any, tf.Tensor]] = {}
    for spec in specs:
        feature = manual.feature_of(batch, spec.index_key, spec)
        if spec.is_timestamp:
            entries[manual.TIMESTAMP_ENTRY] = feature
        elif isinstance(feature, tf.Tensor) and keys.is_number(feature.dtype):
            as_keys = keys.from_numbers(spec.table_name, feature)
            by_table.setdefault(spec.table_name, {})[spec.index_key] = as_keys
        else:
            raise TypeError(
                f"{spec} must name a dense tensor of whole numbers, not {feature!r}. For other "
                "keys, use GraphModifierHook."
            )
    for table_name, features in by_table.items():
        entries.update(manual.entries_for(table_name, features, is_train))
    return entries
