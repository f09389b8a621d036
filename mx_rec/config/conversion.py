"""The options of `convert`, the tables that it chooses, and its report, for any kind of model."""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Collection, NamedTuple, Optional, Sequence, Tuple

from mx_rec.config import arguments, names
from mx_rec.config.table import MAX_RAM_ROWS, RecordLayout

_CACHE_ROWS = 2**20
_CACHE_BYTES = 256 * 2**20
_MOST_SSD_ROWS = 2**31 - 1
_INDEX_BYTES = 32  # For each key, with room to spare.
# Sizes allow for two slots, so that they are the same with any optimizer or none.
_MOST_SLOTS = ("first", "second")


@dataclass(frozen=True)
class ConversionOptions:
    """`convert` documents these. They are checked here."""

    min_rows: int = 100_000
    collision_free: bool = False
    lazy_adam: bool = False
    exclude: Sequence[str] = ()
    device_vocabulary_size: int | None = None
    host_vocabulary_size: int | None = None
    ssd_vocabulary_size: int | None = None
    ssd_data_path: Any = (".",)
    value_dtype: str = "float32"  # The caller checks this one, which takes TensorFlow.

    def __post_init__(self) -> None:
        def keep(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        keep("min_rows", arguments.integer("min_rows", self.min_rows, 1))
        for name in ("collision_free", "lazy_adam"):
            keep(name, arguments.flag(name, getattr(self, name)))
        for tier, least in (("device", 1), ("host", 0), ("ssd", 0)):
            name = f"{tier}_vocabulary_size"
            if getattr(self, name) is not None:
                keep(name, arguments.integer(name, getattr(self, name), least))
        listed = [self.exclude] if isinstance(self.exclude, str) else self.exclude
        try:
            keep("exclude", tuple(re.compile(pattern + "").pattern for pattern in listed))
        except (TypeError, re.error) as error:
            raise TypeError(
                f"exclude must be a list of regular expressions, not {self.exclude!r}: {error}."
            ) from None

    def excludes(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self.exclude)

    def idle_patterns(self, names: Collection[str]) -> list[str]:
        """Those of `exclude` that are in none of these names."""
        return [each for each in self.exclude if not any(re.search(each, name) for name in names)]


class Demand(NamedTuple):
    """A table to be sized."""

    rows: int | None  # None if its keys are no longer hashed into buckets.
    dim: int


class TierSizes(NamedTuple):
    """As `create_table` takes them."""

    device_vocabulary_size: int
    host_vocabulary_size: int
    ssd_vocabulary_size: int


def choose_sizes(
    options: ConversionOptions, tables: Sequence[Demand], ranks: int = 1
) -> list[TierSizes]:
    """Those that are not given make room for every row. The tables share half of the host's RAM.

    A tier takes memory only as keys come, so room costs nothing until it is used.
    """
    record_bytes = [
        RecordLayout.of(table.dim, _MOST_SLOTS, options.value_dtype).record_bytes
        for table in tables
    ]
    # Keys are spread over ranks by a hash, and so not quite evenly.
    wanted = [
        MAX_RAM_ROWS * ranks if rows is None else rows if ranks == 1 else 2 * rows + 64 * ranks
        for rows, _ in tables
    ]
    costs = [size + _INDEX_BYTES for size in record_bytes]
    shares = _shares(ram_bytes() // 2, [rows * cost for rows, cost in zip(wanted, costs)])
    chosen = []
    for table, rows, size, cost, share in zip(tables, wanted, record_bytes, costs, shares):
        device, host = options.device_vocabulary_size, options.host_vocabulary_size
        ssd = options.ssd_vocabulary_size
        if device is None and host == 0 and table.rows is not None:
            device = rows  # No other tier takes the rest.
        device = min(rows, device or ranks * max(1, min(_CACHE_ROWS, _CACHE_BYTES // size)))
        if host is None:
            host = max(1, min(rows, share // cost, MAX_RAM_ROWS * ranks))
        if ssd is None:
            spills = table.rows is not None and host > 0
            ssd = min(max(rows - host, 0), _MOST_SSD_ROWS * ranks) if spills else 0
        chosen.append(TierSizes(device, host, ssd))
    return chosen


def _shares(total: int, needs: Sequence[int]) -> list[int]:
    """Equal ones, but that what a small need leaves over goes to the others."""
    shares = list(needs)
    for done, index in enumerate(sorted(range(len(needs)), key=needs.__getitem__)):
        shares[index] = min(needs[index], total // (len(needs) - done))
        total -= shares[index]
    return shares


def ram_bytes() -> int:
    """The machine's, or its container's if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def table_name(variable: str, collision_free: bool = False) -> str:
    """Checkpoints know the table by this, so it can never change. Two variables never share one."""
    name = names.cleaned(variable.replace("/", "."))
    if name.replace(".", "/") != variable or len(name) > 90:
        name = f"{name[-80:]}.{zlib.crc32(variable.encode()):08x}"
    return f"{name}..keys" if collision_free else name


@dataclass(frozen=True)
class VariableReport:
    """What became of one variable, or of one partition of it.

    Attributes:
        name, shape: The variable's.
        table: The name of the table that replaces it, or None if it stays.
        stays_because: Why it does, as a phrase that follows "it".
        sizes: The table's device, host and SSD vocabulary sizes.
        notes: What else differs, such as a summary that is dropped or an optimizer that became lazy.
    """

    name: str
    shape: Tuple[int, ...]  # noqa: UP006
    table: Optional[str] = None  # noqa: UP045
    stays_because: Optional[str] = None  # noqa: UP045
    sizes: Tuple[int, ...] = ()  # noqa: UP006
    notes: Tuple[str, ...] = ()  # noqa: UP006

    def __str__(self) -> str:
        subject = f"'{self.name}' {list(self.shape)}"
        if self.table is None:
            return f"{subject} stays: it {self.stays_because}."
        tiers = zip(self.sizes, ("on the device", "in RAM", "on SSD"))
        room = ", ".join(f"{rows} rows {where}" for rows, where in tiers if rows)
        return " ".join([f"{subject} is table '{self.table}', with room for {room}.", *self.notes])


@dataclass(frozen=True)
class ConversionReport:
    """What `convert` did. `str` gives a line for each variable.

    Attributes:
        variables: A `VariableReport` for each embedding variable that has `min_rows` rows or more.
    """

    variables: Tuple[VariableReport, ...] = ()  # noqa: UP006

    def __str__(self) -> str:
        converted = sum(variable.table is not None for variable in self.variables)
        summary = f"{converted} of {len(self.variables)} big embedding variables became tables."
        return "\n  ".join([summary, *map(str, self.variables)])
