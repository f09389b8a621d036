"""Tables and lookups."""

from mx_rec.v1.creation import create_table
from mx_rec.v1.lookups.lookup import sparse_lookup

__all__ = ["create_table", "sparse_lookup"]
