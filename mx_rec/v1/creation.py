"""`create_table`: from a user's arguments to a table."""

from __future__ import annotations

import dataclasses
from typing import Any, Sequence

from mx_rec.compat import tf
from mx_rec.config import arguments, names, settings
from mx_rec.config.table import TableConfig
from mx_rec.constants.constants import All2allGradientsOp
from mx_rec.embedding import tables
from mx_rec.native import ops
from mx_rec.v1 import contexts
from mx_rec.v1.lookups import gradients
from mx_rec.v1.lookups.operations import Operations
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.checkpoint_state import CheckpointState
from mx_rec.v1.model.table import Table
from mx_rec.v1.saving import omissions
from mx_rec.v1.variable import CacheVariable


def create_table(
    key_dtype: tf.DType,
    dim: int | tf.TensorShape,
    name: str,
    emb_initializer: Any,
    device_vocabulary_size: int | str = 1,
    host_vocabulary_size: int = 0,
    ssd_vocabulary_size: int = 0,
    ssd_data_path: str | Sequence[str] = (".",),
    is_save: bool = True,
    is_dp: bool = False,
    init_param: float = 1.0,
    all2all_gradients_op: str | All2allGradientsOp = "sum_gradients",
    enable_merge: bool = False,
    padding_keys: int | Sequence[int] | None = None,
    padding_keys_mask: bool = False,
    padding_keys_len: int | None = None,
    value_dtype: tf.DType = tf.float32,
    shard_num: int = 1,
    fusion_optimizer_var: bool = True,
    hashtable_threshold: int = 0,
    *,
    max_ram_bytes: int | None = None,
    keep_strings: bool = False,
    when_full: str = "error",
    optimizer_list: Any = None,
) -> Table:
    """Adds an embedding table to the default graph. A key gets its row when it is first trained.

    The rows in use are in a cache on the device, and the others in host RAM (DDR) or on SSD. Sizes are
    totals, split over the ranks. To choose them, see docs/storage.md.

    Args:
        key_dtype: `tf.int64`, `tf.int32` or `tf.string`.
        dim: A row's width, 1 to 8192, as an int or a `TensorShape`.
        name: Matches `[A-Za-z0-9_.]{1,100}`, and is unique in the graph. Checkpoints know it by this.
        emb_initializer: Any initializer, a function of a shape, or an array. See docs/api.md#new-rows.
        device_vocabulary_size: Rows in the cache. It needs room for one step's distinct keys. Under
            `use_dynamic_expansion` it has at least 2²⁰ rows or 256 MiB of float32 rows, whichever is
            less. `"auto"`, on the CPU backend, grows with the steps. With it and no other size the
            table has no limit.
        host_vocabulary_size: The table's capacity with a DDR tier, or 0 for no such tier.
        ssd_vocabulary_size: Further rows on SSD. It needs `host_vocabulary_size` or `max_ram_bytes`.
        ssd_data_path: One or more local directories for those rows.
        is_save: Whether checkpoints hold the table.
        is_dp: Keeps a whole copy, of these sizes, on every rank.
        init_param: Multiplies new rows.
        all2all_gradients_op: `"sum_gradients"` over the ranks, or `"sum_gradients_and_div_by_ranksize"`.
        enable_merge: Such tables share their ops when they have one dim, optimizer and input. They keep
            separate keys. A step that runs a lookup of one admits the keys of all.
        padding_keys: Integer keys whose first row is never updated. Pad string keys with `""`.
        value_dtype: `tf.bfloat16` or `tf.float16` stores the rows in 16 bits, and rounds their updates
            stochastically. Lookups give float32 all the same. See docs/storage.md#smaller-records.
        max_ram_bytes: A cap on each rank's host RAM for this table. Beyond it the table spills to SSD,
            or gives an error.
        keep_strings: Keeps each string key's text, which exports and searches then give back. See
            docs/strings.md.
        when_full: `"evict"` drops the expired and then the coldest keys when new ones find no room,
            where `"error"` fails the step. See docs/storage.md#when-a-table-is-full.
        padding_keys_mask, padding_keys_len, shard_num, fusion_optimizer_var: Rec SDK's. No effect.
        hashtable_threshold, optimizer_list: The same.

    Returns:
        A `Table`, for `sparse_lookup`. Each session has rows of its own.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range, or the name is taken.
        RuntimeError: It is called in eager mode, `tf.function`, XLA or `tf.distribute`.

    Example:
        >>> table = create_table(
        ...     tf.int64, 16, "items", tf.random_normal_initializer(stddev=0.01),
        ...     device_vocabulary_size=1_000, host_vocabulary_size=50_000)
        >>> table.capacity(), sparse_lookup(table, tf.constant([[3, 10**15]])).shape.as_list()
        (50000, [1, 2, 16])
    """
    if not names.fits_table(name):
        raise ValueError(f"A table's name is {names.TABLE_RULE}, not {name!r}.")
    graph = contexts.current_graph(name)
    if name in graph_model.of(graph).tables:
        raise ValueError(
            f"This graph already has a table named '{name}'. Pass that table to each sparse_lookup, "
            "or give the new one another name."
        )
    config = tables.parse(
        name,
        dim,
        emb_initializer,
        seed=graph.seed,
        key_dtype=key_dtype,
        value_dtype=value_dtype,
        device_vocabulary_size=device_vocabulary_size,
        host_vocabulary_size=host_vocabulary_size,
        ssd_vocabulary_size=ssd_vocabulary_size,
        ssd_data_path=ssd_data_path,
        unlimited=bool(settings.current().use_dynamic_expansion),
        max_ram_bytes=max_ram_bytes,
        is_save=is_save,
        is_dp=is_dp,
        init_param=init_param,
        all2all_gradients_op=all2all_gradients_op,
        padding_keys=padding_keys,
        enable_merge=enable_merge,
        keep_strings=keep_strings,
        when_full=when_full,
    )
    backend = graph_model.of(graph).backend
    if config.cache_start_rows and not backend.cache_on_host:
        raise ValueError(
            f"device_vocabulary_size of table '{name}' is 'auto', which needs the cache in host memory, "
            f"and the backend is {backend.name!r}. Give it a number: after a run with "
            "init(backend='cpu'), table.stats()['peak_step_keys'] is the least that will do."
        )
    arguments.without_meaning(
        "create_table",
        {
            "padding_keys_mask": bool(padding_keys_mask),
            "padding_keys_len": padding_keys_len is not None,
            "shard_num": shard_num != 1,
            "fusion_optimizer_var": not fusion_optimizer_var,
            "hashtable_threshold": hashtable_threshold != 0,
            "optimizer_list": optimizer_list is not None,
        },
    )
    table = _assemble(graph_model.of(graph), config)
    omissions.watch(table)
    return table


def _assemble(model: graph_model.GraphModel, config: TableConfig) -> Table:
    config = dataclasses.replace(config, id=model.table_id(config.name))
    if config.cache_start_rows:
        earlier_caches = sum(t.config.cache_start_rows > 0 for t in model.tables.values())
        config = tables.within_allocators_limit(config, earlier_caches)
    table = Table(model.graph, model.sharding, config)
    with table.building():
        with table.backend.host_scope():
            table.exported_config = tf.constant(table.config.text(), name="options")
            table.handle = ops.table(table.exported_config)
            if config.combines_counts:
                earlier = (t.handle for t in model.tables.values() if t.config.combines_counts)
                table.handle = ops.count_with(table.handle, next(earlier, table.handle))
            table.batch_handle = ops.batch(table.handle)
            table.checkpoint = CheckpointState(config.name, table.handle, table.backend)
        CacheVariable(table, settings.assigned.table_collection)
        table.gradient_token = gradients.hook_table(table)
    table.operations = Operations(table)
    model.tables[config.name] = table
    return table
