"""`hccl_ops`, over MPI."""

from __future__ import annotations

import functools
from typing import Any, Callable

from mx_rec import mode
from mx_rec.compat import devices, plugin, tf
from mx_rec.distributed import collectives
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.runner.plugin.absent import NeedsCard


def on_card(collective: Callable[..., Any]) -> Callable[..., Any]:
    """The emulated card takes the flagged ops for its own, and refuses to run them on the host."""

    @functools.wraps(collective)
    def flagged(*args: Any, **kwargs: Any) -> Any:
        if not mode.is_emulated():
            return collective(*args, **kwargs)
        with devices.flagged(plugin.CARD_OP):
            if get_rank_size() > 1:
                return collective(*args, **kwargs)
            # On one rank it is an identity, which Grappler would drop. An op with state stays.
            kept = tf.raw_ops.RandomUniform(shape=[0], dtype=tf.float32, name=collective.__name__)
            with tf.control_dependencies([kept]):
                return collective(*args, **kwargs)

    return flagged


all_to_all_v = on_card(collectives.all_to_all_v)
all_to_all_v_c = on_card(collectives.all_to_all_v_c)
allgather = on_card(collectives.allgather)
allreduce = on_card(collectives.allreduce)
reduce = on_card(collectives.reduce)
reduce_scatter = on_card(collectives.reduce_scatter)
send = NeedsCard("hccl_ops.send", "Use all_to_all_v.")
receive = NeedsCard("hccl_ops.receive", "Use all_to_all_v.")


@on_card
def broadcast(tensor: Any, root_rank: int, *args: Any, **kwargs: Any) -> Any:
    """The root's values of a list of tensors. See `collectives.broadcast`."""
    if mode.is_emulated() and not isinstance(tensor, (list, tuple)):
        raise TypeError(
            f"Expected list for 'input' argument to 'hcom_broadcast' Op, not {tensor!r}."
        )
    return collectives.broadcast(tensor, root_rank, *args, **kwargs)
