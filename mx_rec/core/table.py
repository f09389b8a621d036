"""What `create_table` returns."""

from mx_rec.v1.model.table import Table

__all__ = ["Table"]
