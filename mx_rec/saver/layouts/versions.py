"""The JSON file of an export of changes, which says what they lead from and to.

A *version* is text that names the value of one table or dense variable.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mx_rec.saver.checkpoint import SavedTable

FILE = "mx-rec-changes.json"
DENSE_FOLDER = "mx-rec-dense"
NUMBERS = "biufc"  # The kinds of NumPy's types that a dense variable may have.
_VERSION = 1

# The signatures of an updatable model.
DESCRIBE, UPDATE = "mx_rec_versions", "mx_rec_update"
SIGNATURES_VERSION = 1


@dataclass(frozen=True)
class TableStep:
    since: str | None  # None if the earlier checkpoint lacks it.
    until: str
    seed: str
    checksums: list[int]  # The CRC-32 of the values of its keys, its rows and its evicted keys.


@dataclass(frozen=True)
class VariableStep:
    since: str | None
    until: str
    dtype: str
    shape: list[int]
    full_name: str  # The variable's own name, where the checkpoint's is a path among objects.
    file: str | None  # None if it has not changed.


@dataclass(frozen=True)
class Steps:
    format: str
    tables: dict[str, TableStep]
    variables: dict[str, VariableStep]


def of_table(table: SavedTable) -> str:
    return f"{table.rows_id:016x}"


def seed_of(table: SavedTable) -> str:
    return "" if table.seed is None else str(table.seed)


def of_array(value: np.ndarray) -> str:
    digest = hashlib.sha256(f"{value.dtype.name} {list(value.shape)} ".encode())
    digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]


def write(path: Path, steps: Steps) -> None:
    path.write_text(json.dumps({"version": _VERSION, **asdict(steps)}, indent=2) + "\n")


def read(path: Path) -> Steps:
    try:
        document = json.loads(path.read_bytes())
        if document["version"] != _VERSION:
            raise ValueError(
                f"it has version {document['version']!r}, and this mx_rec reads {_VERSION}"
            )
        tables = {name: TableStep(**one) for name, one in document["tables"].items()}
        variables = {name: VariableStep(**one) for name, one in document["variables"].items()}
        texts: list[Any] = [one.seed for one in tables.values()]
        texts += [text for one in variables.values() for text in (one.full_name, one.file or "")]
        for steps in (tables, variables):
            texts += [text for one in steps.values() for text in (one.since or "", one.until)]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("a version or a name is not text")
        for table in tables.values():
            _, _, _ = map(int, table.checksums)
        for variable in variables.values():
            np.empty([0, *variable.shape], variable.dtype)
        return Steps(document["format"], tables, variables)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"Cannot read '{path}': {error}. Export the changes again.") from None
