"""The tables' figures since the last report, for `StatisticsHook` and `StatisticsCallback`."""

from __future__ import annotations

import os
from typing import Mapping

from mx_rec.distributed.ranks import get_rank_id
from mx_rec.log import logger

_TIERS = {"cache": "cache", "ddr": "DDR", "ssd": "SSD"}
_OUTCOMES = ("cache_hits", "ddr_hits", "ssd_hits", "admitted", "rejected")
_COUNTERS = ("steps", *_OUTCOMES, "swapped_out", "evicted", "skipped_updates")


class StatisticsReporter:
    def __init__(self) -> None:
        self._before: dict[str, Mapping[str, int]] = {}

    def report(self, step: int, tables: Mapping[str, Mapping[str, int]]) -> dict[str, float]:
        """Logs a line for each table's `stats()`. Gives the figures for TensorBoard, by tag."""
        figures = {}
        for name, stats in tables.items():
            recent = _since(self._before.get(name, {}), stats)
            self._before[name] = stats
            rates = _hit_rates(recent)
            logger.info("Step %d, table '%s': %s", step, name, _described(stats, recent, rates))
            figures.update({f"mx_rec/{name}/{what}": v for what, v in {**stats, **rates}.items()})
        return figures


def folder_of_rank(output_dir: str) -> str:
    """Where this rank writes its summaries."""
    rank = get_rank_id()
    return os.path.join(output_dir, f"rank-{rank}") if rank else output_dir


def _since(before: Mapping[str, int], stats: Mapping[str, int]) -> dict[str, int]:
    if any(stats.get(name, 0) < before.get(name, 0) for name in _COUNTERS):
        before = {}  # The table was initialized or restored meanwhile.
    return {name: stats.get(name, 0) - before.get(name, 0) for name in _COUNTERS}


def _hit_rates(counts: Mapping[str, int]) -> dict[str, float]:
    keys = sum(counts[name] for name in _OUTCOMES)
    return {f"{tier}_hit_rate": counts[f"{tier}_hits"] / keys for tier in _TIERS if keys}


def _described(
    stats: Mapping[str, int], recent: Mapping[str, int], rates: Mapping[str, float]
) -> str:
    parts = [f"{stats['keys']:,} keys"]
    for tier, label in _TIERS.items():
        if stats.get(f"{tier}_keys") or recent[f"{tier}_hits"]:
            size = stats.get(f"{tier}_bytes", 0) / 2**20
            hits = f", {rates[f'{tier}_hit_rate']:.1%} hits" if rates else ""
            parts.append(f"{label} {stats[f'{tier}_keys']:,} ({size:,.1f} MiB{hits})")
    if recent["steps"]:
        changes = ["admitted", "rejected", "swapped_out", "evicted"]
        changes += ["skipped_updates"] if recent["skipped_updates"] else []
        listed = ", ".join(f"{recent[name]:,} {name.replace('_', ' ')}" for name in changes)
        parts.append(f"in {recent['steps']:,} steps {listed}")
    return "; ".join(parts) + "."
