"""What one rank's share of a table is. The engine has the same types, in ops/engine/table."""

from __future__ import annotations

import base64
import enum
import os
import zlib
from dataclasses import dataclass
from typing import Sequence
from urllib.parse import quote

OFF = -1
MAX_DIM = 8192
MAX_RAM_ROWS = 2**30

VALUE_DTYPES = ("float32", "bfloat16", "float16")  # Graphs store their places here.

_VERSION = 2
_STORED_INTEGERS = [
    "id",
    "dim",
    "cache_rows",
    "ddr_rows",
    "ssd_rows",
    "unlimited",
    "max_ram_bytes",
    "access_threshold",
    "eviction_threshold",
    "count_per_occurrence",
    "rec_sdk_admission",
    "read_only",
    "max_increments",
    "rank",
    "ranks",
    "replicated",
    "revision",
]
_STORED_UNLESS_ZERO = [
    "takes_saved_slots",
    "reads_initial_rows",
    "keep_strings",
    "evicts_when_full",
    "cache_start_rows",
]


class Distribution(enum.IntEnum):
    CONSTANT = 0
    UNIFORM = 1
    NORMAL = 2
    TRUNCATED_NORMAL = 3


class Sampling(enum.IntEnum):
    ROWS = 0
    SIGNED_ROWS = 1
    COLUMNS = 2


class Sample(bytes):
    """Rows of little-endian float32. Ranks compare their options as text, which this keeps short."""

    def __repr__(self) -> str:
        return f"<{len(self)} bytes with the checksum {zlib.crc32(self):08x}>"


@dataclass(frozen=True)
class InitializerConfig:
    distribution: Distribution = Distribution.CONSTANT
    center: float = 0.0
    spread: float = 0.0
    constant_row: tuple[float, ...] = ()
    seed: int = 0
    sample: Sample | None = None
    sampling: Sampling = Sampling.ROWS


@dataclass(frozen=True)
class Field:
    """A part of a record: the weights, or one of an optimizer's slots."""

    name: str  # As checkpoints know it.
    width: int
    initial_value: float = 0.0  # A slot's. The table's initializer gives the weights.
    dtype: str = "float32"  # Only the weights can have another.
    row_wise: bool = False  # A slot with one value, and not one for each weight.

    @property
    def words(self) -> int:
        """How many float32 hold it in a cache or a record. Each holds two 16-bit values."""
        return self.width if self.dtype == "float32" else (self.width + 1) // 2


@dataclass(frozen=True)
class RecordLayout:
    """What is stored for each key, in every tier and file: its weights, and then its slots."""

    fields: tuple[Field, ...]

    @staticmethod
    def of(dim: int, slots: Sequence[str] = (), dtype: str = "float32") -> RecordLayout:
        weights = Field("weights", dim, dtype=dtype)
        return RecordLayout((weights, *(Field(name, dim) for name in slots)))

    def with_slot(self, name: str, initial_value: float, row_wise: bool = False) -> RecordLayout:
        width = 1 if row_wise else self.fields[0].width
        return RecordLayout((*self.fields, Field(name, width, initial_value, row_wise=row_wise)))

    @property
    def slots(self) -> tuple[Field, ...]:
        return self.fields[1:]

    @property
    def widths(self) -> list[int]:
        """In words."""
        return [field.words for field in self.fields]

    @property
    def record_bytes(self) -> int:
        return 4 * sum(self.widths)


@dataclass(frozen=True)
class TableConfig:
    """`create_table` documents most of these."""

    name: str
    id: int  # Names the table in this process, across the sessions that run its graph.
    layout: RecordLayout
    initializer: InitializerConfig = InitializerConfig()
    key_dtype: str = "int64"
    padding_keys: tuple[int, ...] = ()
    keep_strings: bool = False

    cache_rows: int = 1
    cache_start_rows: int = 0  # If not 0, the cache uses only these until a step needs more.
    ddr_rows: int = 0
    ssd_rows: int = 0
    unlimited: bool = False
    max_ram_bytes: int = OFF
    ssd_directories: tuple[str, ...] = ()
    evicts_when_full: bool = False

    access_threshold: int = OFF
    eviction_threshold: int = OFF
    count_per_occurrence: int = 1
    rec_sdk_admission: bool = False
    combines_counts: bool = False  # It shares each key's count with the other such tables.

    # A read of a key with no row gives the row that the key would start with, in place of zeros.
    reads_initial_rows: bool = False
    read_only: bool = True  # It has no training lookup.
    is_save: bool = True
    max_increments: int = 0
    enable_merge: bool = False
    takes_saved_slots: bool = False  # A restore or an update sets its slots, and `layout` has none.

    rank: int = 0
    ranks: int = 1
    replicated: bool = False
    averages_over_ranks: bool = False

    revision: int = 0  # Counts the edits to its ops. A session that has missed one is refused.

    @property
    def dim(self) -> int:
        return self.layout.fields[0].width

    @property
    def value_dtype(self) -> str:
        return self.layout.fields[0].dtype

    @property
    def capacity(self) -> int:
        """The keys that its tiers were sized for."""
        return self.ddr_rows + self.ssd_rows or self.cache_rows

    @property
    def keeps_history(self) -> bool:
        has_threshold = self.access_threshold != OFF or self.eviction_threshold != OFF
        return has_threshold or self.evicts_when_full

    def text(self) -> str:
        """What the engine needs of it, as the `name=value` lines that a graph stores."""
        lines = [
            f"version={_VERSION}",
            f"name={quote(self.name)}",
            *(f"{name}={int(getattr(self, name))}" for name in _STORED_INTEGERS),
            f"distribution={int(self.initializer.distribution)}",
            f"center={self.initializer.center!r}",
            f"spread={self.initializer.spread!r}",
            f"seed={self.initializer.seed}",
            *(f"constant={value!r}" for value in self.initializer.constant_row),
            *(
                f"{'row_wise_' * slot.row_wise}slot={quote(slot.name)} {slot.initial_value!r}"
                for slot in self.layout.slots
            ),
            *(f"padding_key={key}" for key in self.padding_keys),
            *(f"ssd_directory={quote(os.fsencode(path))}" for path in self.ssd_directories),
        ]
        given = (name for name in _STORED_UNLESS_ZERO if getattr(self, name))
        lines += [f"{name}={int(getattr(self, name))}" for name in given]
        if self.value_dtype != "float32":
            lines.append(f"value_dtype={VALUE_DTYPES.index(self.value_dtype)}")
        if self.initializer.sample is not None:
            lines.append(f"sampling={int(self.initializer.sampling)}")
            lines.append(f"sample={base64.b64encode(self.initializer.sample).decode()}")
        return "\n".join(lines)
