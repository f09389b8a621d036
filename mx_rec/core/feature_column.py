"""Tables as feature columns."""

from mx_rec.v1.feature_column import embedding_column

__all__ = ["embedding_column"]
