"""What an object-based SavedModel says of a table. See docs/formats.md#tables-in-keras-exports."""

from __future__ import annotations

import json
import re
import secrets
from dataclasses import dataclass

from mx_rec.config.table import VALUE_DTYPES

KIND = "table"  # TensorFlow knows the object and its saver as `REGISTERED_NAME`.
REGISTERED_NAME = f"mx_rec.{KIND}"
ATTRIBUTE = "_mx_rec_table"  # On each read of a table's handle. It holds the table's label.

_VERSION = 1


@dataclass(frozen=True)
class ExportedTable:
    label: str  # Tells it from the export's other tables, which may have its name.
    name: str
    dim: int
    key_dtype: str
    is_save: bool
    options: str  # As `TableConfig.text` gives them, for a table that is only read.
    version: int = _VERSION

    def options_of_a_copy(self) -> str:
        """With a new id, so that the tables that are opened from one export share nothing."""
        return re.sub(r"(?m)^id=\d+$", f"id={1 + secrets.randbits(62)}", self.options)


def value_dtype_in(options: str) -> str:
    found = re.search(r"(?m)^value_dtype=([012])$", options)
    return VALUE_DTYPES[int(found[1]) if found else 0]


def parse(description: str) -> ExportedTable:
    fields = json.loads(description)
    if fields["version"] > _VERSION:
        raise ValueError(
            f"Table '{fields['name']}' was exported by a later version of mx_rec. Upgrade mx_rec."
        )
    return ExportedTable(**fields)


def entry_name(path: str) -> str:
    """Of the manifest of the table that has this path among a checkpoint's objects."""
    return f"{path}/manifest:0"
