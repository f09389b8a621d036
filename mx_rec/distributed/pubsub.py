"""Short messages to all other ranks, which no step waits for. On one rank they do nothing."""

from __future__ import annotations

from typing import Callable

from mx_rec.distributed import job
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.distributed.rpc import Subscriber


def publish(topic: str, content: bytes) -> None:
    """Any thread may call it. A rank with no subscriber drops the message."""
    if get_rank_size() > 1:
        job.current().comm.send_to_peers("published", (topic, content))


def subscribe(topic: str, subscriber: Subscriber) -> Callable[[], None]:
    """Calls `subscriber(rank, content)` on the service thread, until the result is called."""
    if get_rank_size() == 1:
        return lambda: None
    listed, entry = job.current().rpc.subscribers, (topic, subscriber)
    listed.append(entry)
    return lambda: listed.remove(entry) if entry in listed else None
