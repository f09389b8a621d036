"""Tables and lookups."""

from mx_rec.core.creation import create_table
from mx_rec.core.lookup import sparse_lookup

__all__ = ["create_table", "sparse_lookup"]
