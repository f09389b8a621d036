"""What `create_table` returns."""

from mx_rec.v1.table import Table

__all__ = ["Table"]
