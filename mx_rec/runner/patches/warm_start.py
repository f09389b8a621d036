"""Lists of checkpoints, patterns and renames in a warm start. Later entries win."""

from __future__ import annotations

import functools
from typing import Any, Callable

from mx_rec.compat import warm_starts
from mx_rec.v1.model import graph_model
from mx_rec.v1.saving import warm_requests, warm_start


def install() -> None:
    warm_starts.replace_warm_start(_taking_lists)


def _taking_lists(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def patched(
        ckpt_to_initialize_from: Any,
        vars_to_warm_start: Any = ".*",
        var_name_to_vocab_info: Any = None,
        var_name_to_prev_var_name: Any = None,
    ) -> None:
        requests = warm_requests.requests_in(
            warm_starts.Settings(
                ckpt_to_initialize_from, vars_to_warm_start, None, var_name_to_prev_var_name
            )
        )
        tables = list(graph_model.of().tables.values())
        if tables and not any(request.is_dense for request in requests):
            for table in tables:
                warm_start.start(table, requests)
            requests = [request.without(tables) for request in requests]
        for request in requests:
            stock(request.checkpoint, request.chosen, var_name_to_vocab_info, request.renames)

    return patched
