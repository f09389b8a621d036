"""From a user's arguments to a table's config, for every front end."""

from __future__ import annotations

import dataclasses
import os
import secrets
from typing import Any, Sequence

import numpy as np

from mx_rec import environment, mode
from mx_rec.compat import tf
from mx_rec.config import arguments, settings
from mx_rec.config.table import MAX_DIM, MAX_RAM_ROWS, OFF, RecordLayout, TableConfig
from mx_rec.constants.constants import All2allGradientsOp
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.embedding import initializers

AUTOMATIC = object()  # As a device_vocabulary_size: the cache that an unlimited table would have.

# An unlimited table's cache has at least this many rows or bytes, whichever is less.
_AUTOMATIC_CACHE_ROWS = 2**20
_AUTOMATIC_CACHE_BYTES = 256 * 2**20
# A cache of the size "auto" reserves addresses for this many bytes of rows, and takes RAM as it grows.
_GROWING_CACHE_BYTES = 2**30
_FIRST_ROWS_IF_RAM_IS_SCARCE = 1024
_PARTS_OF_RAM = 32  # A hundred such caches, with two slots each, then reserve half of it.


def parse(
    name: str,
    dim: Any,
    initializer: Any,
    *,
    seed: int | None,
    key_dtype: Any,
    device_vocabulary_size: Any,
    host_vocabulary_size: Any,
    ssd_vocabulary_size: Any,
    ssd_data_path: Any,
    unlimited: bool,
    max_ram_bytes: Any,
    is_save: Any,
    is_dp: Any,
    init_param: Any,
    all2all_gradients_op: Any,
    padding_keys: Any,
    keep_strings: Any = False,
    when_full: Any = "error",
    enable_merge: Any = False,
    value_dtype: Any = tf.float32,
) -> TableConfig:
    """The whole table, over all ranks, with no slots. `create_table` documents the arguments."""
    of = f"of table '{name}'"
    stored_as = parse_value_dtype(f"value_dtype {of}", value_dtype)
    reduction = arguments.choice(
        f"all2all_gradients_op {of}",
        getattr(all2all_gradients_op, "value", all2all_gradients_op),
        [member.value for member in All2allGradientsOp],
    )
    key_dtype = _dtype(f"key_dtype {of}", key_dtype, [tf.int64, tf.int32, tf.string])
    scale = arguments.number(f"init_param {of}", init_param)
    config = TableConfig(
        name=name,
        id=new_table_id(),
        layout=RecordLayout.of(_dim(f"dim {of}", dim), dtype=stored_as),
        key_dtype=key_dtype.name,
        padding_keys=_padding_keys(f"padding_keys {of}", padding_keys, key_dtype),
        keep_strings=_keep_strings(f"keep_strings {of}", keep_strings, key_dtype),
        evicts_when_full=arguments.choice(f"when_full {of}", when_full, ["error", "evict"])
        == "evict",
        unlimited=unlimited,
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
    if config.evicts_when_full and config.unlimited:
        raise ValueError(
            f"when_full {of} is 'evict', and the table has no capacity, so it is never full. Give it "
            "a host_vocabulary_size, and leave use_dynamic_expansion off."
        )
    use = initializers.Use(config, scale, seed)
    start = initializers.describe(initializer, use)
    initializers.check_range(start, use)
    return dataclasses.replace(config, initializer=start)


def parse_value_dtype(what: str, value: Any) -> str:
    return _dtype(what, value, [tf.float32, tf.bfloat16, tf.float16]).name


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


def _keep_strings(what: str, value: Any, key_dtype: tf.DType) -> bool:
    keeps = arguments.flag(what, value)
    if keeps and key_dtype != tf.string:
        raise ValueError(f"{what} needs key_dtype=tf.string, and its keys are {key_dtype.name}.")
    return keeps


def _padding_keys(what: str, keys: Any, key_dtype: tf.DType) -> tuple[int, ...]:
    if keys is None:
        return ()
    if key_dtype == tf.string:
        raise ValueError(f"{what} cannot be used with string keys. Pad with '', which is no key.")
    listed = keys if isinstance(keys, (list, tuple, set, range, np.ndarray)) else [keys]
    return tuple(sorted({arguments.integer(f"Each of {what}", key, -(2**63)) for key in listed}))


def _float32_row_bytes(config: TableConfig) -> int:
    """What a cache is sized by. Its slots are not known yet, and they are float32 in any table."""
    return 4 * config.dim


def _with_tiers(config: TableConfig, device: Any, host: Any, ssd: Any, paths: Any) -> TableConfig:
    of = f"of table '{config.name}'"
    ranks = 1 if config.replicated else get_rank_size()
    most = MAX_RAM_ROWS * ranks
    ddr_rows = arguments.integer(f"host_vocabulary_size {of}", host, 0, most)
    ssd_rows = arguments.integer(f"ssd_vocabulary_size {of}", ssd, 0, (2**31 - 1) * ranks)
    automatic = min(_AUTOMATIC_CACHE_ROWS, _AUTOMATIC_CACHE_BYTES // _float32_row_bytes(config))
    if device is AUTOMATIC:
        device = min(automatic * ranks, ddr_rows + ssd_rows or most)
    if isinstance(device, str) and device == "auto":
        config = _with_growing_cache(config, ddr_rows + ssd_rows, automatic, ssd_rows > 0)
        cache_rows = config.cache_rows
    else:
        what = f"device_vocabulary_size {of}"
        if isinstance(device, str):
            raise TypeError(f"{what} must be an integer or 'auto', not {device!r}.")
        cache_rows = arguments.integer(what, device, int(not config.unlimited), most)
        cache_rows = max(cache_rows, automatic * ranks if config.unlimited else 0)
    if config.unlimited:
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


def _with_growing_cache(
    config: TableConfig, capacity: int, usual: int, has_ssd: bool
) -> TableConfig:
    """Its sizes are those of one rank. With no `capacity` the table has no limit."""
    unlimited = config.unlimited or capacity == 0
    rows = min(
        _GROWING_CACHE_BYTES // _float32_row_bytes(config), MAX_RAM_ROWS if unlimited else capacity
    )
    is_scarce = has_ssd or config.max_ram_bytes != OFF
    first = min(rows, _FIRST_ROWS_IF_RAM_IS_SCARCE if is_scarce else usual)
    return dataclasses.replace(config, unlimited=unlimited, cache_rows=rows, cache_start_rows=first)


def within_allocators_limit(config: TableConfig, earlier_caches: int) -> TableConfig:
    """For a growing cache that is a variable, in a graph that has `earlier_caches` of them.

    With oneDNN, TensorFlow hands out no more addresses than the machine has RAM, used or not. How many
    tables will follow is not known, so the n-th gets an n-th of what the first does.
    """
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    share = ram // (_PARTS_OF_RAM * (1 + earlier_caches))
    rows = min(config.cache_rows, max(1, share // _float32_row_bytes(config)))
    first = min(rows, config.cache_start_rows)
    return dataclasses.replace(config, cache_rows=rows, cache_start_rows=first)


def _directories(what: str, paths: Any) -> tuple[str, ...]:
    listed = (paths or ["."]) if isinstance(paths, (list, tuple)) else [paths]
    if not all(isinstance(path, (str, os.PathLike)) for path in listed):
        raise TypeError(f"{what} must be a directory or a list of directories, not {paths!r}.")
    for path in map(os.fspath, listed):
        if "://" in path or "\0" in path:
            raise ValueError(f"{what} must be on a local disk, and {path!r} is not.")
    return tuple(dict.fromkeys(os.path.abspath(os.path.expanduser(path)) for path in listed))


def new_table_id() -> int:
    return 1 + secrets.randbits(62)
