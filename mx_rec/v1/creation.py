"""`create_table`: from a user's arguments to a table."""

from __future__ import annotations

import dataclasses
import os
import secrets
from typing import Any, Sequence

import numpy as np

from mx_rec import environment, mode
from mx_rec.compat import tf
from mx_rec.config import arguments, names, settings
from mx_rec.config.table import MAX_DIM, MAX_RAM_ROWS, OFF, RecordLayout, TableConfig
from mx_rec.constants.constants import All2allGradientsOp
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.embedding import initializers
from mx_rec.native import ops
from mx_rec.v1 import contexts
from mx_rec.v1.lookups import gradients
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.checkpoint_state import CheckpointState
from mx_rec.v1.model.table import Table
from mx_rec.v1.saving import omissions
from mx_rec.v1.variable import CacheVariable

# An unlimited table's cache has at least this many rows or bytes, whichever is less.
_AUTOMATIC_CACHE_ROWS = 2**20
_AUTOMATIC_CACHE_BYTES = 256 * 2**20


def create_table(
    key_dtype: tf.DType,
    dim: int | tf.TensorShape,
    name: str,
    emb_initializer: Any,
    device_vocabulary_size: int = 1,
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
            `use_dynamic_expansion` it has at least 2²⁰ rows or 256 MiB of them, whichever is less.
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
        value_dtype: The type of the rows, which must be `tf.float32`.
        max_ram_bytes: A cap on each rank's host RAM for this table. Beyond it the table spills to SSD,
            or gives an error.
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
    of = f"of table '{name}'"
    _dtype(f"value_dtype {of}", value_dtype, [tf.float32])
    reduction = arguments.choice(
        f"all2all_gradients_op {of}",
        getattr(all2all_gradients_op, "value", all2all_gradients_op),
        [member.value for member in All2allGradientsOp],
    )
    key_dtype = _dtype(f"key_dtype {of}", key_dtype, [tf.int64, tf.int32, tf.string])
    scale = arguments.number(f"init_param {of}", init_param)
    config = TableConfig(
        name=name,
        id=1 + secrets.randbits(62),
        layout=RecordLayout.of(_dim(f"dim {of}", dim)),
        key_dtype=key_dtype.name,
        padding_keys=_padding_keys(f"padding_keys {of}", padding_keys, key_dtype),
        unlimited=bool(settings.current().use_dynamic_expansion),
        max_ram_bytes=(
            OFF
            if max_ram_bytes is None
            else arguments.integer(f"max_ram_bytes {of}", max_ram_bytes, 1)
        ),
        rec_sdk_admission=mode.is_rec_sdk(),
        max_increments=int(settings.current().incremental_saves),
        replicated=arguments.flag(f"is_dp {of}", is_dp),
        is_save=arguments.flag(f"is_save {of}", is_save),
        averages_over_ranks=reduction != All2allGradientsOp.SUM_GRADIENTS.value,
        enable_merge=arguments.flag(f"enable_merge {of}", enable_merge),
        combines_counts=environment.flag("USE_COMBINE_FAAE"),
    )
    config = _with_tiers(
        config, device_vocabulary_size, host_vocabulary_size, ssd_vocabulary_size, ssd_data_path
    )
    start = initializers.describe(emb_initializer, initializers.Use(config, scale, graph.seed))
    config = dataclasses.replace(config, initializer=start)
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
    table = Table(model.graph, model.sharding, config)
    with table.building():
        with table.backend.host_scope():
            table.exported_config = tf.constant(table.config.text(), name="options")
            table.handle = ops.table(table.exported_config)
            if config.combines_counts:
                earlier = (t.handle for t in model.tables.values() if t.config.combines_counts)
                table.handle = ops.count_with(table.handle, next(earlier, table.handle))
            table.batch_handle = ops.batch(table.handle)
            table.checkpoint = CheckpointState(config.name, table.handle)
        CacheVariable(table, settings.assigned.table_collection)
        table.gradient_token = gradients.hook_table(table)
    model.tables[config.name] = table
    return table


def _dtype(what: str, value: Any, choices: Sequence[tf.DType]) -> tf.DType:
    try:
        dtype = tf.as_dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or dtype not in choices:
        allowed = " or ".join(f"tf.{choice.name}" for choice in choices)
        raise TypeError(f"{what} must be {allowed}, not {value!r}.")
    return dtype


def _dim(what: str, dim: Any) -> int:
    if isinstance(dim, tf.TensorShape):
        if dim.ndims != 1 or not dim.is_fully_defined():
            raise ValueError(f"{what} must have one known dimension, not {dim}.")
        dim = dim.as_list()[0]
    if isinstance(dim, (float, np.floating)):
        raise TypeError(f"{what} must be an integer, not {dim!r}.")
    return arguments.integer(what, tf.dimension_value(dim), 1, MAX_DIM)


def _padding_keys(what: str, keys: Any, key_dtype: tf.DType) -> tuple[int, ...]:
    if keys is None:
        return ()
    if key_dtype == tf.string:
        raise ValueError(f"{what} cannot be used with string keys. Pad with '', which is no key.")
    listed = keys if isinstance(keys, (list, tuple, set, range, np.ndarray)) else [keys]
    return tuple(sorted({arguments.integer(f"Each of {what}", key, -(2**63)) for key in listed}))


def _with_tiers(config: TableConfig, device: Any, host: Any, ssd: Any, paths: Any) -> TableConfig:
    of = f"of table '{config.name}'"
    ranks = 1 if config.replicated else get_rank_size()
    most = MAX_RAM_ROWS * ranks
    cache_rows = arguments.integer(
        f"device_vocabulary_size {of}", device, int(not config.unlimited), most
    )
    ddr_rows = arguments.integer(f"host_vocabulary_size {of}", host, 0, most)
    ssd_rows = arguments.integer(f"ssd_vocabulary_size {of}", ssd, 0, (2**31 - 1) * ranks)
    if config.unlimited:
        automatic = min(_AUTOMATIC_CACHE_ROWS, _AUTOMATIC_CACHE_BYTES // config.layout.record_bytes)
        cache_rows = max(cache_rows, automatic * ranks)
        arguments.without_meaning(
            "With use_dynamic_expansion and no SSD, create_table",
            {"host_vocabulary_size": ddr_rows > 0 and ssd_rows == 0},
        )
    if ssd_rows > 0 and ddr_rows == 0 and config.max_ram_bytes == OFF:
        raise ValueError(
            f"ssd_vocabulary_size {of} is {ssd_rows}, but nothing says how much stays in RAM. Set "
            "host_vocabulary_size or max_ram_bytes as well."
        )
    directories = _directories(f"ssd_data_path {of}", paths) if ssd_rows > 0 else ()
    return dataclasses.replace(
        config,
        cache_rows=cache_rows,
        ddr_rows=ddr_rows,
        ssd_rows=ssd_rows,
        ssd_directories=directories,
    )


def _directories(what: str, paths: Any) -> tuple[str, ...]:
    listed = (paths or ["."]) if isinstance(paths, (list, tuple)) else [paths]
    if not all(isinstance(path, (str, os.PathLike)) for path in listed):
        raise TypeError(f"{what} must be a directory or a list of directories, not {paths!r}.")
    for path in map(os.fspath, listed):
        if "://" in path or "\0" in path:
            raise ValueError(f"{what} must be on a local disk, and {path!r} is not.")
    return tuple(dict.fromkeys(os.path.abspath(os.path.expanduser(path)) for path in listed))
