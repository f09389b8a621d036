"""Short messages to all other ranks, which no step waits for. On one rank they do nothing."""

from __future__ import annotations

import functools
from typing import Callable

from mx_rec.distributed import job
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.distributed.requests import Requests
from mx_rec.distributed.wire import Message

Subscriber = Callable[[int, bytes], None]


class _Subscribers:
    def __init__(self, this: job.Job) -> None:
        self.listed: list[tuple[str, Subscriber]] = []
        self._requests = this.part(Requests)
        this.handle("notice", self._on_notice)

    def _on_notice(self, message: Message) -> None:
        topic, content = message.body
        for wanted, subscriber in list(self.listed):
            if wanted == topic:
                self._requests.later(functools.partial(subscriber, message.sender, content))


def post(topic: str, content: bytes) -> None:
    """Any thread may call it. A rank with no subscriber drops the notice."""
    if get_rank_size() > 1:
        job.current().tell_peers("notice", (topic, content))


def subscribe(topic: str, subscriber: Subscriber) -> Callable[[], None]:
    """Calls `subscriber(rank, content)` on the service thread, until the result is called."""
    if get_rank_size() == 1:
        return lambda: None
    listed, entry = job.current().part(_Subscribers).listed, (topic, subscriber)
    listed.append(entry)
    return lambda: listed.remove(entry) if entry in listed else None
