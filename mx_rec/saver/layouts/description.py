"""The JSON file beside an export's tables. It holds what their arrays cannot."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, Mapping

from mx_rec.config.table import VALUE_DTYPES
from mx_rec.files import AnyPath
from mx_rec.saver.layouts.base import TableFacts, regular_file

FILE = "mx-rec-export.json"  # No table has a hyphen in its name.
_VERSION = 2
_OF_VERSION_2 = {"value_dtype": "float32", "row_wise_slots": []}  # With what version 1 implies.
_MAX_BYTES = 64 * 2**20


def write(path: Path, layout: str, since: str | None, tables: Mapping[str, TableFacts]) -> None:
    """In version 1 if that can say it all, so that earlier releases read it."""
    facts = {name: asdict(table) for name, table in tables.items()}
    is_plain = all(table.items() >= _OF_VERSION_2.items() for table in facts.values())
    for table in facts.values() if is_plain else ():
        for name in _OF_VERSION_2:
            del table[name]
    document = {
        "version": 1 if is_plain else _VERSION,
        "format": layout,
        "since": since,
        "tables": facts,
    }
    path.write_text(json.dumps(document, indent=2) + "\n")


def read(directory: AnyPath) -> dict[str, TableFacts]:
    """Empty for files that came from elsewhere."""
    path = directory / FILE
    if not path.exists():
        return {}
    try:
        _require(regular_file(path).stat().st_size <= _MAX_BYTES, "it is far too large")
        document = json.loads(path.read_bytes())
        version = document["version"]
        if version not in (1, _VERSION):
            raise ValueError(f"it has version {version!r}, and this mx_rec reads up to {_VERSION}")
        return {name: _checked(TableFacts(**facts)) for name, facts in document["tables"].items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"Cannot read '{path}': {error}. Remove it to import the arrays alone."
        ) from None


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _is_integer(value: Any, bits: int) -> bool:
    return type(value) is int and 0 <= value < 2**bits


def _checked(facts: TableFacts) -> TableFacts:
    counts = [facts.keys, facts.dim, *facts.counters.values()]
    _require(all(_is_integer(count, 63) for count in counts), "a count is not a whole number")
    _require(facts.seed is None or _is_integer(facts.seed, 64), "a seed is not a uint64")
    _require(facts.key_type in (None, "integer", "string"), "a key_type is not known")
    has_strings = facts.keep_strings is True and facts.key_type == "string"
    _require(has_strings or facts.keep_strings is False, "keep_strings does not fit its key_type")
    is_int64 = (type(value) is int and -(2**63) <= value < 2**63 for value in facts.state.values())
    _require(all(is_int64), "a table's state is not whole numbers")
    names = [*facts.slots, *facts.counters, *facts.state]
    _require(all(isinstance(n, str) and n.isprintable() for n in names), "a name is not text")
    _require(facts.value_dtype in VALUE_DTYPES, "a value_dtype is not known")
    row_wise = facts.row_wise_slots
    are_slots = isinstance(row_wise, list) and all(name in facts.slots for name in row_wise)
    _require(are_slots, "row_wise_slots is not a list of its slots")
    return facts
