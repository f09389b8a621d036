"""The JSON file beside an export's tables. It holds what their arrays cannot."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, Mapping

from mx_rec.files import AnyPath
from mx_rec.saver.layouts.base import TableFacts, regular_file

FILE = "mx-rec-export.json"  # No table has a hyphen in its name.
_VERSION = 1
_MAX_BYTES = 64 * 2**20


def write(path: Path, layout: str, since: str | None, tables: Mapping[str, TableFacts]) -> None:
    facts = {name: asdict(table) for name, table in tables.items()}
    document = {"version": _VERSION, "format": layout, "since": since, "tables": facts}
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
        if version != _VERSION:
            raise ValueError(f"it has version {version!r}, and this mx_rec reads {_VERSION}")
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
    return facts
