"""One rank's share of one table, as the engine takes it. Mirrors ops/engine/table/options.h."""

from __future__ import annotations

import base64
import enum
import os
import zlib
from dataclasses import dataclass, fields
from urllib.parse import quote

OFF = -1
MAX_DIM = 8192
MAX_RAM_ROWS = 2**30

_VERSION = 2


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
class SlotOptions:
    name: str
    initial_value: float


@dataclass(frozen=True)
class TableConfig:
    name: str
    id: int
    dim: int
    initializer: InitializerConfig = InitializerConfig()
    slots: tuple[SlotOptions, ...] = ()
    padding_keys: tuple[int, ...] = ()

    cache_rows: int = 1
    ddr_rows: int = 0
    ssd_rows: int = 0
    unlimited: bool = False
    max_ram_bytes: int = OFF
    ssd_directories: tuple[str, ...] = ()

    access_threshold: int = OFF
    eviction_threshold: int = OFF
    count_per_occurrence: int = 1
    rec_sdk_admission: bool = False

    read_only: bool = True
    max_increments: int = 0

    rank: int = 0
    ranks: int = 1
    replicated: bool = False

    revision: int = 0  # See `Table.rewire`.

    @property
    def keeps_history(self) -> bool:
        return self.access_threshold != OFF or self.eviction_threshold != OFF

    def text(self) -> str:
        """The `name=value` lines that the graph stores."""
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        lines = [
            f"version={_VERSION}",
            f"name={quote(self.name)}",
            *(f"{name}={int(value)}" for name, value in values if isinstance(value, int)),
            f"distribution={int(self.initializer.distribution)}",
            f"center={self.initializer.center!r}",
            f"spread={self.initializer.spread!r}",
            f"seed={self.initializer.seed}",
            *(f"constant={value!r}" for value in self.initializer.constant_row),
            *(f"slot={quote(slot.name)} {slot.initial_value!r}" for slot in self.slots),
            *(f"padding_key={key}" for key in self.padding_keys),
            *(f"ssd_directory={quote(os.fsencode(path))}" for path in self.ssd_directories),
        ]
        if self.initializer.sample is not None:
            lines.append(f"sampling={int(self.initializer.sampling)}")
            lines.append(f"sample={base64.b64encode(self.initializer.sample).decode()}")
        return "\n".join(lines)
