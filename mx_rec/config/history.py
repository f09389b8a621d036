"""A table's rule of admission and eviction, as users give it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

from mx_rec.config import arguments
from mx_rec.config.table import OFF

_FIELDS = ("access_threshold", "eviction_threshold", "faae_coefficient")


@dataclass(frozen=True)
class HistoryRule:
    access_threshold: int = OFF
    eviction_threshold: int = OFF
    faae_coefficient: int = 1


def parse_rule(of: str, config: Any) -> HistoryRule:
    if config is None:
        return HistoryRule()
    if not isinstance(config, Mapping) or not set(config) <= set(_FIELDS):
        raise ValueError(
            f"access_and_evict_config {of} must be a dict with some of {_FIELDS}, not {config!r}."
        )
    given = {
        name: arguments.integer(f"{name} {of}", value, 1 if name == "faae_coefficient" else OFF)
        for name, value in config.items()
        if value is not None
    }
    return HistoryRule(**given)
