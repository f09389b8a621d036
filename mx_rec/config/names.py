"""The names of tables, slots and counters."""

from __future__ import annotations

import itertools
import re
from typing import Container

TABLE_RULE = "1 to 100 letters, digits, dots and underscores"

_OTHER_CHARACTER = re.compile(r"[^A-Za-z0-9_.]")


def fits_table(name: object) -> bool:
    return isinstance(name, str) and 1 <= len(name) <= 100 and not _OTHER_CHARACTER.search(name)


def of_variable(table_name: str) -> str:
    """The table's own, unless that starts as no op's name can."""
    return f"table/{table_name}" if table_name.startswith("_") else table_name


def cleaned(text: str) -> str:
    """With an underscore for each character that a table's name cannot have."""
    return _OTHER_CHARACTER.sub("_", text)


def unused(name: str, taken: Container[str]) -> str:
    """The first of `name`, `name_1`, `name_2` and so on that is not taken."""
    candidates = (f"{name}_{i}" if i else name for i in itertools.count())
    return next(candidate for candidate in candidates if candidate not in taken)
