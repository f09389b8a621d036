"""Binds a feature of the batch to a table."""

from __future__ import annotations

from mx_rec.config import arguments
from mx_rec.config.history import parse_rule


class FeatureSpec:
    """Binds `batch[index_key]` to a table, for `get_asc_insert_func` and `sparse_lookup`.

    Args:
        name: The feature's name.
        table_name: The table that its keys belong to. None takes `name`.
        index_key: Its key or position in the batch. None takes `name`.
        access_threshold, eviction_threshold, faae_coefficient: See docs/api.md#admission-and-eviction.
        is_timestamp: Whether it holds the batch's time, in place of keys. See docs/api.md#time.
        batch_size, feat_count: Rec SDK's. No effect.

    Raises:
        TypeError: `name` is empty or no string, or a threshold is no integer.
        ValueError: A threshold is below -1, or `faae_coefficient` below 1.

    Example:
        >>> FeatureSpec("item", table_name="items", access_threshold=2).index_key
        'item'
    """

    def __init__(
        self,
        name: str,
        table_name: str | None = None,
        index_key: str | int | None = None,
        access_threshold: int | None = None,
        eviction_threshold: int | None = None,
        is_timestamp: bool | None = None,
        batch_size: int | None = None,
        faae_coefficient: int = 1,
        *,
        feat_count: int | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"A FeatureSpec's name must be a string, not {name!r}.")
        of = f"of FeatureSpec '{name}'"
        self.name = name
        self.table_name = name if table_name is None else table_name
        self.index_key = name if index_key is None else index_key
        self.is_timestamp = is_timestamp is not None and arguments.flag(
            f"is_timestamp {of}", is_timestamp
        )
        self.rule = parse_rule(
            of,
            {
                "access_threshold": access_threshold,
                "eviction_threshold": eviction_threshold,
                "faae_coefficient": faae_coefficient,
            },
        )
        arguments.without_meaning(
            "FeatureSpec",
            {"batch_size": batch_size is not None, "feat_count": feat_count is not None},
        )

    def __repr__(self) -> str:
        return f"FeatureSpec({self.name!r}, {self.table_name!r}, {self.index_key!r})"
