"""Reads the rank table, the file that tells HCCL which card each rank has."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any


def cards_by_rank(path: str) -> dict[int, int]:
    """Each card's number on its host. It takes `server_list`, and the `rank_list` of newer chips."""
    try:
        return _cards(json.loads(Path(os.path.expanduser(path)).read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ValueError(
            f"RANK_TABLE_FILE is {path!r}, which cannot be read as a rank table: {reason}. Correct "
            "the file, or unset the variable."
        ) from error


def _cards(table: Any) -> dict[int, int]:
    if isinstance(table, dict) and "rank_list" in table:
        # Nothing there says which ranks share a host.
        hosts = [[entry] for entry in _entries(table, "rank_list")]
    else:
        hosts = [_entries(server, "device") for server in _entries(table, "server_list")]
    cards: dict[int, int] = {}
    for entries in hosts:
        taken = set()
        for entry in entries:
            rank, card = _number(entry, "rank_id"), _number(entry, "device_id")
            if rank in cards:
                raise ValueError(f"it lists rank {rank} twice")
            if card in taken:
                raise ValueError(f"it gives card {card} of one server to two ranks")
            cards[rank] = card
            taken.add(card)
    return cards


def _entries(parent: Any, name: str) -> list[Any]:
    entries = parent.get(name) if isinstance(parent, dict) else None
    if not isinstance(entries, list) or not entries:
        raise ValueError(f'the list "{name}" is missing or empty')
    return entries


def _number(entry: Any, name: str) -> int:
    value = entry.get(name) if isinstance(entry, dict) else None
    text = str(value).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise ValueError(f'a "{name}" is {json.dumps(value)}, and must be a whole number')
    return int(text)
