"""`Dataset.eos_map`."""

from __future__ import annotations

from typing import Any

import tensorflow

from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.config.settings import NO_CAP
from mx_rec.constants.constants import EVAL_CHANNEL_ID, TRAIN_CHANNEL_ID
from mx_rec.distributed import shortest
from mx_rec.distributed.ranks import get_rank_size


def install() -> None:
    # Version 1's datasets derive from it.
    tensorflow.compat.v2.data.Dataset.eos_map = eos_map


def eos_map(
    self: tf.data.Dataset,
    librec: Any,
    channel_id: int,
    max_train_steps: int = NO_CAP,
    max_eval_steps: int = NO_CAP,
) -> tf.data.Dataset:
    """This dataset, ending on every rank where the shortest does, or at its channel's count.

    Channel 0 is training's and 1 evaluation's, and a count of -1 is no limit. `librec` is Rec SDK's op
    library, which is not needed here.
    """
    channel = arguments.integer(
        "eos_map's channel_id", channel_id, TRAIN_CHANNEL_ID, EVAL_CHANNEL_ID
    )
    caps = {
        TRAIN_CHANNEL_ID: arguments.integer("eos_map's max_train_steps", max_train_steps, NO_CAP),
        EVAL_CHANNEL_ID: arguments.integer("eos_map's max_eval_steps", max_eval_steps, NO_CAP),
    }
    capped = self.take(caps[channel])
    return capped if get_rank_size() == 1 else shortest.of(capped, f"eos_map's channel {channel}")
