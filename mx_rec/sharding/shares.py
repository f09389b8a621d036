"""A rank's part of a table, and what the ranks must agree on.

A table is whole and local until its first training lookup is lowered. So a graph that only evaluates
or exports restores every key, and needs no other rank.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Sequence

from mx_rec.config.settings import Settings
from mx_rec.config.table import MAX_RAM_ROWS, TableConfig

_SETTINGS = ("sync_mode", "sync_every_steps", "gradient_merge", "exchange_dtype", "use_dynamic")
_AGREED = [
    "dim",
    "value_dtype",
    "initializer",
    "key_dtype",
    "keep_strings",
    "evicts_when_full",
    "padding_keys",
    "access_threshold",
    "eviction_threshold",
    "count_per_occurrence",
    "rec_sdk_admission",
    "combines_counts",
    "is_save",
    "max_increments",
    "enable_merge",
    "replicated",
    "averages_over_ranks",
]


def rows_of_one_rank(rows: int, ranks: int, most: int = MAX_RAM_ROWS) -> int:
    """An even share, and six standard deviations more, since a hash does not split keys evenly."""
    return min(rows, most, math.ceil(rows / ranks + 6 * math.sqrt(rows * (ranks - 1)) / ranks))


def of_rank(config: TableConfig, rank: int, ranks: int) -> TableConfig:
    config = dataclasses.replace(config, rank=rank, ranks=ranks)
    if config.replicated:
        return config
    ssd_rows = rows_of_one_rank(config.ssd_rows, ranks, 2**31 - 1)
    ddr_rows = rows_of_one_rank(config.ddr_rows, ranks)
    if config.evicts_when_full and ssd_rows > 0:  # Its capacity shows, so the tiers must not.
        total = rows_of_one_rank(config.capacity, ranks, ddr_rows + ssd_rows)
        ddr_rows = min(ddr_rows, total - 1)
        ssd_rows = total - ddr_rows
    return dataclasses.replace(config, ddr_rows=ddr_rows, ssd_rows=ssd_rows)


def row_dtype(settings: Settings, config: TableConfig) -> str:
    """What a table's rows travel as. Those of a 16-bit table lose nothing in its own dtype."""
    return settings.exchange_dtype if config.value_dtype == "float32" else config.value_dtype


def description(settings: Settings, tables: Sequence[TableConfig]) -> dict[str, Any]:
    described: dict[str, Any] = {f"init's {name}": getattr(settings, name) for name in _SETTINGS}
    described["The list of trained tables"] = sorted(config.name for config in tables)
    for config in tables:
        for name in _AGREED:
            described[f"the {name} of table '{config.name}'"] = str(getattr(config, name))
        described[f"the slots of table '{config.name}'"] = str(config.layout.slots)
    return described
