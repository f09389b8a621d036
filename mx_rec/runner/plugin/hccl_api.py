"""CANN's `hccl.manage.api` and `hccl.split.api`, for the one group that holds every rank."""

from __future__ import annotations

from typing import Any

from mx_rec.distributed import ranks
from mx_rec.distributed.collectives import WORLD
from mx_rec.runner.plugin.absent import NeedsCard, for_the_card

create_group = NeedsCard("create_group", f"Use the group {WORLD!r}.")
destroy_group = NeedsCard("destroy_group", f"Use the group {WORLD!r}.")


def _in_world(group: str, value: int) -> int:
    if group != WORLD:
        raise ValueError(f"Off Ascend there is only the group {WORLD!r}, not {group!r}.")
    return value


def get_rank_size(group: str = WORLD) -> int:
    return _in_world(group, ranks.get_rank_size())


def get_rank_id(group: str = WORLD) -> int:
    return _in_world(group, ranks.get_rank_id())


def get_local_rank_size(group: str = WORLD) -> int:
    return _in_world(group, ranks.get_local_rank_size())


def get_local_rank_id(group: str = WORLD) -> int:
    told = ranks.local_rank()
    return _in_world(group, get_rank_id() % get_local_rank_size() if told is None else told)


def get_world_rank_from_group_rank(group: str, group_rank_id: int) -> int:
    return _in_world(group, group_rank_id)


def get_group_rank_from_world_rank(world_rank_id: int, group: str) -> int:
    return _in_world(group, world_rank_id)


def set_split_strategy_by_idx(idxList: Any, group: str = WORLD) -> None:
    for_the_card("set_split_strategy_by_idx")


def set_split_strategy_by_size(dataSizeList: Any, group: str = WORLD) -> None:
    for_the_card("set_split_strategy_by_size")
