"""A rank's part of a table, and what the ranks must agree on.

A table is whole and local until its first training lookup is lowered. So a graph that only evaluates
or exports restores every key, and needs no other rank.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Iterable

from mx_rec.config.settings import Settings
from mx_rec.config.table import MAX_RAM_ROWS

if TYPE_CHECKING:
    from mx_rec.v1.table import Table

_SETTINGS = ("sync_mode", "sync_every_steps", "gradient_merge", "use_dynamic")
_OPTIONS = (
    "dim",
    "initializer",
    "layout",
    "key_dtype",
    "is_save",
    "averages_over_ranks",
    "enable_merge",
    "combines_counts",
    "padding_keys",
    "replicated",
    "access_threshold",
    "eviction_threshold",
    "count_per_occurrence",
    "rec_sdk_admission",
    "max_increments",
)


def rows_of_one_rank(rows: int, ranks: int, most: int = MAX_RAM_ROWS) -> int:
    """An even share, and six standard deviations more, since a hash does not split keys evenly."""
    return min(rows, most, math.ceil(rows / ranks + 6 * math.sqrt(rows * (ranks - 1)) / ranks))


def shard(table: Table, rank: int, ranks: int) -> None:
    whole, changes = table.whole_options, {"rank": rank, "ranks": ranks}
    if not whole.replicated:
        changes["ddr_rows"] = rows_of_one_rank(whole.ddr_rows, ranks)
        changes["ssd_rows"] = rows_of_one_rank(whole.ssd_rows, ranks, 2**31 - 1)
    table.change_options("shard", **changes)


def description(settings: Settings, tables: Iterable[Table]) -> dict[str, Any]:
    described: dict[str, Any] = {f"init's {name}": getattr(settings, name) for name in _SETTINGS}
    tables = list(tables)
    described["The list of trained tables"] = sorted(table.table_name for table in tables)
    for table in tables:
        values = {name: getattr(table.config, name) for name in _OPTIONS}
        for name, value in values.items():
            described[f"the {name} of table '{table.table_name}'"] = str(value)
    return described
